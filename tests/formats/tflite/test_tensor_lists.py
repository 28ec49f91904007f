"""A loop that sets one item of a list on each turn compiles its body once."""

import pytest

import nndriver
from nndriver.compiler.control_flow import ControlStep
from nndriver.compiler.plans import PlanCache
from tests.support.models import refused
from tests.support.nets import BOOL, FLOAT, INT32, built, check_against_litert

ROWS = 12


def packed(n, first, rest):
    return n.op("PACK", first, rest, rest, table="Pack", valuesCount=3)


def joined(n, first, rest):
    return n.op("CONCATENATION", n.op("RESHAPE", first, [1]), [rest, rest], table="Concatenation")


def recurrence(vector=packed, turns=ROWS, start=0, skipped=1, also_reads_head=False):
    """The state of each turn goes to the row of that turn. Converters write `vector` both ways."""

    def arguments(n):
        return n.input((), INT32), n.input((1, 4)), n.input((ROWS, 1, 4))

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
        given = start, n.input((1, 4)), n.input((ROWS, 1, 4))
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


def test_litert_runs_the_loop_itself_when_it_comes_first(monkeypatch):
    monkeypatch.delattr(ControlStep, "run")
    check_against_litert(nndriver.open("litert"), recurrence())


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
