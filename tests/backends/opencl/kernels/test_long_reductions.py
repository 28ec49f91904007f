"""Reductions of many terms to a few outputs, which a GPU takes in two steps where it can."""

import pytest

from tests.support.nets import check_against_litert


def reduced(op, shape, axes):
    return lambda n: n.op(op, n.input(shape), axes, table="Reducer")


CASES = {
    "mean": (reduced("MEAN", (2, 70, 66, 6), [1, 2]), 2),
    "largest of all": (reduced("REDUCE_MAX", (5, 1000), [0, 1]), 2),
    "global pool": (lambda n: n.pool("MAX_POOL_2D", n.input((1, 65, 66, 4)), (65, 66), 66), 2),
    "a prime count": (reduced("REDUCE_MIN", (3, 4099), [1]), 1),
    "axes apart": (reduced("MEAN", (70, 3, 66), [0, 2]), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result_and_the_steps(like_a_gpu, workloads, name):
    build, steps = CASES[name]
    check_against_litert(like_a_gpu, build)
    assert len(workloads[0].loaded.plan.kernels) == steps
