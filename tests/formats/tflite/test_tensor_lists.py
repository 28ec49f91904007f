"""A loop that sets one item of a list on each turn compiles its body once."""

import pytest

import nndriver
from nndriver.compiler.control_flow import ControlStep
from nndriver.compiler.plans import PlanCache
from nndriver.formats.tflite.reader import TfliteFile
from nndriver_litert.sandbox import SandboxedFile
from tests.support.models import refused
from tests.support.nets import BOOL, FLOAT, INT32, built, check_against_litert

ROWS = 12


def packed(n, first, rest):
    return n.op("PACK", first, rest, rest, table="Pack", valuesCount=3)


def joined(n, first, rest):
    return n.op("CONCATENATION", n.op("RESHAPE", first, [1]), [rest, rest], table="Concatenation")


def recurrence(vector=packed, turns=ROWS, start=0, skipped=1, also_reads_head=False, width=4):
    """The state of each turn goes to the row of that turn. Converters write `vector` both ways."""

    def arguments(n):
        return n.input((), INT32), n.input((1, 4)), n.input((ROWS, 1, width))

    def body(n):
        turn, state, rows = arguments(n)
        state = n.op("TANH", n.binary("ADD", state, 0.5))
        head = n.op("SLICE", rows, [0, 0, 0], vector(n, turn, -1))
        tail = n.op("SLICE", rows, vector(n, n.binary("ADD", turn, skipped), 0), [-1, -1, -1])
        item = (
            n.op("EXPAND_DIMS", state, 0) if vector is packed else n.op("RESHAPE", state, [1, 1, 4])
        )
        rows = n.op("CONCATENATION", head, item, tail, table="Concatenation")
        if also_reads_head:
            state = n.binary("ADD", state, n.op("SUM", head, [0], table="Reducer"))
        return [n.binary("ADD", turn, 1), state, rows]

    def build(n):
        condition = n.subgraph(lambda inner: inner.op("LESS", arguments(inner)[0], turns, to=BOOL))
        options = {"condSubgraphIndex": condition, "bodySubgraphIndex": n.subgraph(body)}
        given = start, n.input((1, 4)), n.input((ROWS, 1, width))
        return n.op("WHILE", *given, to=[INT32, FLOAT, FLOAT], table="While", **options)[1:]

    return build


def operations_in_bodies(build):
    model = nndriver.Model.from_tflite(built(build)[0])
    return {each.type for subgraph in model.referenced for each in subgraph.operations}


@pytest.mark.parametrize("vector", [packed, joined])
def test_the_body_compiles_once(device, vector, monkeypatch):
    compiled, compile_plan = [], PlanCache._compile

    def counting(cache, *arguments):
        compiled.append(cache)
        return compile_plan(cache, *arguments)

    monkeypatch.setattr(PlanCache, "_compile", counting)
    check_against_litert(device, recurrence(vector))
    assert compiled and len(compiled) == len(set(compiled))


@pytest.mark.parametrize("vector", [packed, joined])
def test_litert_runs_the_loop_itself_with_fixed_shapes(vector, monkeypatch):
    def noted(self, file, *tensors):
        names.update(TfliteFile(file.content).operator_names())
        load(self, file, *tensors)

    names, load = set(), SandboxedFile.__init__
    monkeypatch.setattr(SandboxedFile, "__init__", noted)
    monkeypatch.delattr(ControlStep, "run")
    check_against_litert(nndriver.open("litert"), recurrence(vector))
    assert "DYNAMIC_UPDATE_SLICE" in names and "SLICE" not in names


def test_another_value_may_grow_from_empty_beside_the_list():
    def arguments(n):
        return n.input((), INT32), n.input((ROWS, 4)), n.input((0, 4))

    def body(n):
        turn, rows, grown = arguments(n)
        item = n.op("EXPAND_DIMS", n.op("TANH", n.op("GATHER", rows, turn, table="Gather")), 0)
        after = n.binary("ADD", turn, 1)
        head = n.op("SLICE", rows, [0, 0], n.op("PACK", turn, -1, table="Pack", valuesCount=2))
        tail = n.op("SLICE", rows, n.op("PACK", after, 0, table="Pack", valuesCount=2), [-1, -1])
        rows = n.op("CONCATENATION", head, item, tail, table="Concatenation")
        return [after, rows, n.op("CONCATENATION", grown, item, table="Concatenation")]

    def build(n):
        condition = n.subgraph(lambda inner: inner.op("LESS", arguments(inner)[0], 3, to=BOOL))
        options = {"condSubgraphIndex": condition, "bodySubgraphIndex": n.subgraph(body)}
        given = 0, n.input((ROWS, 4)), n.input((0, 4))
        return n.op("WHILE", *given, to=[INT32, FLOAT, FLOAT], table="While", **options)[1:]

    assert "SET_ROW" in operations_in_bodies(build)
    check_against_litert(nndriver.open("litert"), build)


@pytest.mark.parametrize(
    "options", [{"skipped": 0, "turns": 3}, {"skipped": 2, "turns": 3}, {"also_reads_head": True}]
)
def test_other_uses_of_the_slices_stay_as_they_are(reference, options):
    assert "SET_ROW" not in operations_in_bodies(recurrence(**options))
    check_against_litert(reference, recurrence(**options))


@pytest.mark.parametrize("options", [{"turns": ROWS + 1}, {"start": -1}])
def test_an_index_outside_the_list_fails_the_run(device, options):
    content, inputs = built(recurrence(**options))
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    with refused("WHILE"):
        prepared.execute(inputs)


def test_an_item_that_is_narrower_than_the_list_is_refused(device):
    content, inputs = built(recurrence(width=8))
    with pytest.raises(nndriver.DriverError):
        device.prepare(nndriver.Model.from_tflite(content)).execute(inputs)
