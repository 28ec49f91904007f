"""The int16 and int32 forms of builtins, against LiteRT's reference kernels."""

import numpy as np
import pytest

import nndriver
from tests.support.models import noise
from tests.support.nets import BOOL, INT8, INT16, INT32, INT64, built, check_against_litert

PLAIN_INT16, COARSER = (np.int16, 0, 0), (np.int16, 0.00031, 0)
NEARLY_Q12 = (np.int16, 1.0006 * 2**-12, 0)
CODES = np.arange(-(2**15), 2**15, 7)
SMALL = [-7, -2, 3, 5, 9, -1]


def function(name, codes=CODES, **options):
    return lambda n: n.op(name, n.input(codes.shape, INT16, codes), to=COARSER, **options)


def binary(name, kind, other, to):
    return lambda n: n.binary(name, n.input((30, 7), kind), n.input((7,), other), to=to)


def plain(name, kind, others, **options):
    return lambda n: n.binary(
        name, n.input((6,), kind, SMALL), n.input((6,), kind, others), **options
    )


def indexed(name, shape, **options):
    return lambda n: n.op(name, n.input((4, 3)), n.input(shape, PLAIN_INT16, [2, 1]), **options)


def matmul(kind, other, to):
    def build(n):
        factors = n.input((2, 3, 9), kind), n.input((2, 9, 4), other)
        return n.op("BATCH_MATMUL", *factors, to=to, table="BatchMatMul")

    return build


def dense_with_wide_weights(n):
    weights = n.constant(noise((5, 21), np.int16), (np.int16, 1e-5, 0))
    return n.op("FULLY_CONNECTED", n.input((3, 21), INT16), weights, None, table="FullyConnected")


# Each group is one model, as each costs a build on OpenCL.
GROUPS = {
    "functions": [
        function("ABS"),
        function("EXP"),
        function("LOG", CODES[CODES > 256]),
        function("SQRT", CODES[CODES >= 0]),
        function("RSQRT", CODES[CODES >= 0]),
        function("GELU", table="Gelu", approximate=False),
        function("GELU", table="Gelu", approximate=True),
        lambda n: n.op("RSQRT", n.input((3,), (np.int16, 0.000385, 0), [1, 2, 60]), to=COARSER),
        *(
            lambda n, name=name: n.op(name, n.input((99,), NEARLY_Q12), to=(np.int16, 2**-15, 0))
            for name in ("TANH", "LOGISTIC")
        ),
        function("LEAKY_RELU", table="LeakyRelu", alpha=0.3),
    ],
    "pairs": [
        binary("DIV", INT16, COARSER, INT16),
        binary("PRELU", INT16, (np.int8, 0.01, 0), COARSER),
        binary("GREATER_EQUAL", INT16, INT16, BOOL),
    ],
    "plain": [
        plain("POW", INT32, [3, 0, 9, 1, 2, 7]),
        plain("DIV", INT32, [2, 1, -2, 2, 1, 3], fusedActivationFunction=3),
        plain("FLOOR_DIV", PLAIN_INT16, [2, -1, -2, 3, 4, 5]),
        plain("FLOOR_MOD", PLAIN_INT16, [2, -1, -2, 3, 4, 5]),
        lambda n: n.op("ABS", n.input((6,), PLAIN_INT16, SMALL)),
    ],
    "means": [
        lambda n: n.op("MEAN", n.input((3, 40), INT32), [1], table="Reducer"),
        lambda n: n.op("MEAN", n.input((3, 2), INT64, SMALL), [1], table="Reducer"),
    ],
    "conversions": [
        lambda n: n.op("QUANTIZE", n.input((99,), INT16), to=(np.int32, 3e-8, 0)),
        lambda n: n.op(
            "QUANTIZE", n.input((3,), (np.int32, 1e-7, 0), [-(10**7), 9, 10**8]), to=INT16
        ),
        lambda n: n.op("LOG", n.input((99,), INT8)),
    ],
    "indexes": [
        indexed("GATHER", (2,), table="Gather"),
        indexed("GATHER_ND", (1, 2)),
        lambda n: n.op(
            "TOPK_V2", n.input((9,), INT16), n.constant(3, PLAIN_INT16), to=[INT16, PLAIN_INT16]
        )[1],
        lambda n: n.op(
            "HASHTABLE_LOOKUP",
            *(n.input((2,), INT32, [4, 5]), [-2, 4, 9], n.input((3, 2), INT16)),
            to=[INT16, (np.uint8, 0, 0)],
        )[0],
    ],
    "products": [
        matmul((np.int8, 0.1, 0), (np.int8, 0.1, 0), INT32),
        matmul(INT16, (np.int8, 0.002, 0), INT16),
        dense_with_wide_weights,
    ],
}


def together(name):
    return lambda n: [build(n) for build in GROUPS[name]]


@pytest.mark.parametrize("name", GROUPS)
def test_each_backend(device, reference, name):
    prepared, outputs = check_against_litert(device, together(name))
    if "litert" not in prepared.placement:
        _, exact = check_against_litert(reference, together(name))
        assert all(map(np.array_equal, outputs, exact))


def test_where_litert_wraps_or_fails(device):
    def build(n):
        dividends, divisors = (n.input((2,), INT16, each) for each in ([5, -5], [0, 0]))
        bases, exponents = (n.input((3,), INT32, each) for each in ([3, 2, -1], [21, -1, -3]))
        return [
            n.binary("DIV", dividends, divisors),
            n.binary("LESS", n.input((2,), INT16, [30, 32]), n.input((), COARSER, 20), to=BOOL),
            n.binary("POW", bases, exponents),
            n.op("LOG", n.input((2,), (np.int16, 0.1, 0), [-300, 100]), to=(np.int16, 1e-4, 0)),
        ]

    content, inputs = built(build)
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    assert [each.tolist() for each in prepared.execute(inputs)] == [
        [32767, -32768],
        [True, False],
        [3**21 % 2**32, 0, -1],
        [-32768, 23026],
    ]
