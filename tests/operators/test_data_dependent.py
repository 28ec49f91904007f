"""Operators whose sizes or indexes come from values: bad ones fail the run, and limits hold."""

import numpy as np
import pytest

import nndriver
from nndriver import budget, limits
from nndriver.engine.device import LocalDevice
from tests.formats.tflite.cases import CASES
from tests.support.backends import Picky
from tests.support.graphs import from_net
from tests.support.models import assert_agree, refused
from tests.support.nets import BOOL, FLOAT, INT32, INT64, built

SIZED = {
    "RANGE": lambda n: n.op("RANGE", 0, n.input((), INT32), 1),
    "ONE_HOT": lambda n: n.op("ONE_HOT", 0, n.input((), INT32), 1.0, 0.0, to=FLOAT, table="OneHot"),
    "UNSORTED_SEGMENT_SUM": lambda n: n.op("UNSORTED_SEGMENT_SUM", [1.0], [0], n.input((), INT32)),
}


@pytest.mark.parametrize(
    ("case", "position", "value", "message"),
    [
        ("SCATTER_ND-float32", 0, 4, "out of range"),
        ("SCATTER_ND-float32", 0, -1, "out of range"),
        ("UNSORTED_SEGMENT_SUM-float32", 1, 6, "out of range"),
        ("SEGMENT_SUM-float32", 1, 4, "rise by at most 1"),
        ("SEGMENT_SUM-float32", 1, 1, "rise by at most 1"),
        ("RANGE-int32", 1, -4, "do not lead from"),
        ("BROADCAST_ARGS-int64", 1, 5, "do not broadcast"),
    ],
)
def test_a_bad_value_fails_one_run(exact, case, position, value, message):
    prepared, (_, inputs) = exact.prepare(from_net(CASES[case])), built(CASES[case])
    before, spoilt = prepared.execute(inputs), [each.copy() for each in inputs]
    spoilt[position].flat[-1] = value
    with refused(message):
        prepared.execute(spoilt)
    assert_agree(prepared.execute(inputs), before)


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("name", SIZED)
def test_a_size_is_checked_before_it_is_allocated(exact, name):
    prepared = exact.prepare(from_net(SIZED[name]))
    with limits.applied(limits.Limits(memory_bytes=budget.bytes_in_use() + 2**24)):
        for size, limit in ((2**28, "memory_bytes"), (2**31 - 1, "tensor_bytes")):
            with pytest.raises(nndriver.DriverError, match=f"the limit {limit}="):
                prepared.execute([np.int32(size)])
    assert prepared.execute([np.int32(0)])[0].shape == (0,)


def test_where_finds_none_or_all(exact):
    prepared = exact.prepare(from_net(CASES["WHERE-bool"]))
    for value in (False, True):
        mask = np.full((3, 1, 50), value)
        assert_agree(prepared.execute([mask]), [np.argwhere(mask)])


def test_what_where_finds_is_held_to_the_limit(reference):
    prepared = reference.prepare(from_net(lambda n: n.op("WHERE", n.input((99,), BOOL), to=INT64)))
    with (
        limits.applied(limits.Limits(tensor_bytes=400)),
        refused("tensor_bytes=400", "RESOURCE_EXHAUSTED_PERSISTENT"),
    ):
        prepared.execute([np.ones(99, bool)])


def test_one_plan_serves_a_range_wherever_it_starts():
    def build(n):
        start = n.input((), INT32)
        return n.op("RANGE", start, n.binary("ADD", start, 3), 1)

    prepared = LocalDevice({"picky": (backend := Picky())}).prepare(from_net(build))
    prepared.execute([np.int32(0)])
    plans = len(backend.compiled)
    assert prepared.execute([np.int32(7)])[0].tolist() == [7, 8, 9]
    assert len(backend.compiled) == plans
