"""STABLEHLO_CASE, against LiteRT."""

import numpy as np
import pytest

import nndriver
from tests.formats.tflite.stateful import add_to, handle, initialise
from tests.support.graphs import from_net
from tests.support.litert import run_litert
from tests.support.models import assert_agree, refused
from tests.support.nets import FLOAT, INT32, built

FUNCTIONS = ("NEG", "ABS", "EXP", "SIN", "FLOOR")


def case(n, branches, size=3):
    inputs = n.input((), INT32, 0), n.input((size,))
    options = {"table": "StablehloCase", "branchSubgraphIndices": branches}
    return n.op("STABLEHLO_CASE", *inputs, to=FLOAT, **options)


def switch(names):
    def build(n):
        bodies = [n.subgraph(lambda b, name=name: b.op(name, b.input((3,)))) for name in names]
        return case(n, bodies)

    return build


@pytest.mark.parametrize("count", [1, 2, 5])
def test_each_index_chooses_what_litert_chooses(device, count):
    content, (_, data) = built(switch(FUNCTIONS[:count]))
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    for index in (*range(-1, count + 1), -(2**31), 2**31 - 1):
        inputs = [np.array(index, np.int32), data]
        assert_agree(prepared.execute(inputs), run_litert(content, inputs))


def test_only_the_chosen_branch_changes_a_variable(reference):
    def build(n):
        initialise(n)
        plain = n.subgraph(lambda b: b.op("NEG", b.input((2,))))
        adding = n.subgraph(lambda b: add_to(b, handle(b), b.input((2,))))
        case(n, [plain, plain, adding, plain], 2)
        return n.op("READ_VARIABLE", handle(n), to=FLOAT)

    with reference.prepare(from_net(build)).stream() as stream:
        totals = [stream.execute([np.int32(x), np.float32([1, 2])])[0] for x in (0, 2, 1, 2, 9)]
    np.testing.assert_allclose(np.diff(totals, axis=0), [[1, 2], [0, 0], [1, 2], [0, 0]])


def test_a_switch_needs_a_branch():
    with refused("needs an index and a branch"):
        from_net(switch(()))
