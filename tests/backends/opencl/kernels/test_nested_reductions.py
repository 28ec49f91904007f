"""A short reduction inside a long one whose threads take unequal shares, which PoCL miscompiled."""

import pytest

from tests.support.nets import check_against_litert


def summed(n, data, axis):
    return n.op("SUM", data, [axis], table="Reducer")


CASES = {
    "sum": lambda n: summed(n, summed(n, n.input((3, 178, 2)), 2), 1),
    "softmax": lambda n: n.op(
        "SOFTMAX", summed(n, n.input((3, 178, 2)), 2), table="Softmax", beta=1.0
    ),
    "pool": lambda n: summed(n, n.pool("MAX_POOL_2D", n.input((1, 21, 17, 1)), (3, 3)), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result(opencl, name):
    check_against_litert(opencl, CASES[name])
