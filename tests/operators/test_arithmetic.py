"""The extension's elementwise arithmetic at each type's extremes, against Python's own numbers."""

import math
import operator
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

import nndriver
from nndriver.model.types import OperandType
from tests.support.models import (
    F16,
    F32,
    I32,
    NONE,
    QI8,
    QU8,
    RELU,
    RELU1,
    RELU6,
    Builder,
    refused,
)
from tests.support.service import running_service

U8, I8, U16, I16, U32 = (f"TENSOR_{n}" for n in ("UINT8", "INT8", "UINT16", "INT16", "UINT32"))
QI16 = "TENSOR_QUANT16_SYMM"

FUNCTIONS = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "SATURATING_ADD": operator.add,
    "SATURATING_SUB": operator.sub,
    "MAXIMUM": max,
    "MINIMUM": min,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2,
    "DIV": operator.truediv,
    "POW": math.pow,
}
BOUNDS = {NONE: (-math.inf, math.inf), RELU: (0, math.inf), RELU1: (-1, 1), RELU6: (0, 6)}

# Each is the (type, scale, zero point) of the two inputs and the output.
INTEGER_ROWS = [
    *([(kind,)] * 3 for kind in (U8, I8, U16, I16, I32, U32)),
    *([(first,), (second,), (I16,)] for first, second in ((U8, U8), (U8, I16), (I16, U8))),
    [(QU8, 0.05, 0), (QU8, 0.11, 255), (QU8, 0.3, 128)],
    [(QI8, 0.05, -128), (QI8, 0.02, 127), (QI8, 0.04, -3)],
    [(QI16, 2**-12, 0)] * 3,
    [(QI16, 0.0003, 0), (QI16, 0.00011, 0), (QI16, 0.005, 0)],
    [(QI16, 3.0, 0), (QI16, 0.7, 0), (QI16, 0.9, 0)],
]


def rows(*table):
    return pytest.mark.parametrize("row", table, ids=lambda row: "-".join(o[0][7:] for o in row))


def dtype_of(operand):
    return OperandType[operand[0]].dtype


def limits_of(operand):
    return int(np.iinfo(dtype_of(operand)).min), int(np.iinfo(dtype_of(operand)).max)


def extremes(operand):
    low, high = limits_of(operand)
    middle, root = (low + high) // 2, math.isqrt(high)
    near = [low, low + 1, middle, middle + 1, high - 1, high, -1, 0, 1, 7, root, root + 1, -root]
    return sorted({value for value in near if low <= value <= high})


def calls_for(row):
    """(operation, activation). Every operation comes bare, and with one of the activations."""
    kind = OperandType[row[2][0]]
    names = list(FUNCTIONS)[
        : 9 if kind.dtype.kind == "f" else 6 if kind.name in (I8, U16, U32) else 7
    ]
    return [(name, NONE) for name in names] + [(name, 1 + i % 3) for i, name in enumerate(names)]


def table_model(row, calls, first, second):
    """Each call on every pair of values, by broadcasting. Joined, they need few kernels."""
    builder = Builder(extended=True)
    a, b = builder.input([len(first), 1], *row[0]), builder.input([len(second)], *row[1])
    tables = [builder.op(name, a, b, activation, to=row[2]) for name, activation in calls]
    model = builder.model(builder.op("CONCATENATION", *tables, 0) if tables[1:] else tables[0])
    return model, [np.array(first, dtype_of(row[0]))[:, None], np.array(second, dtype_of(row[1]))]


def exact(row, name, activation, a, b):
    """The stored result, before any rounding."""
    low, high = limits_of(row[2])
    floor, ceiling = BOUNDS[activation]
    if len(row[2]) == 1:
        value = FUNCTIONS[name](a, b)
        if not name.startswith("SATURATING"):
            value = (value - low) % (high - low + 1) + low
        return min(max(value, floor, low), ceiling, high)
    scales = [Fraction(float(np.float32(operand[1]))) for operand in row]
    real = FUNCTIONS[name]((a - row[0][2]) * scales[0], (b - row[1][2]) * scales[1])
    return min(max(min(max(real, floor), ceiling) / scales[2] + row[2][2], low), high)


def check_integers(device, row, calls):
    first, second = extremes(row[0]), extremes(row[1])
    model, inputs = table_model(row, calls, first, second)
    (output,) = device.prepare(model).execute(inputs)
    assert output.dtype == dtype_of(row[2])
    for (call, a, b), got in zip(product(calls, first, second), output.flat, strict=True):
        assert abs(int(got) - exact(row, *call, a, b)) < 1, (call, a, b, got)
    return output


@rows(*INTEGER_ROWS)
def test_integers_on_the_reference(reference, row):
    check_integers(reference, row, calls_for(row))


@rows(*INTEGER_ROWS)
def test_integers_on_opencl(opencl, reference, row):
    outputs = (check_integers(device, row, calls_for(row)) for device in (opencl, reference))
    np.testing.assert_array_equal(*outputs)


@rows(*INTEGER_ROWS)
def test_litert_is_right_or_declines(row):
    with nndriver.open(["litert", "reference"]) as device:
        for call in calls_for(row):
            check_integers(device, row, [call])


def test_over_grpc():
    with (
        running_service("--compute", "reference") as (address, _),
        nndriver.connect(address, timeout=120) as device,
    ):
        for row in INTEGER_ROWS:
            check_integers(device, row, calls_for(row))


@rows([(F32,)] * 3, [(F16,)] * 3)
@pytest.mark.parametrize("backend", ["reference", "opencl"])
def test_floats(request, backend, row):
    limits = np.finfo(dtype_of(row[2]))
    first, second = [float(limits.tiny), 0.5, 1, 3, float(limits.max)], [-2, -0.5, 0.25, 1, 3]
    calls = calls_for(row)[2:]
    model, inputs = table_model(row, calls, first, second)
    (output,) = request.getfixturevalue(backend).prepare(model).execute(inputs)
    reals = [
        min(max(FUNCTIONS[name](a, b), BOUNDS[activation][0]), BOUNDS[activation][1])
        for (name, activation), a, b in product(calls, first, second)
    ]
    with np.errstate(over="ignore"):
        expected = np.array(reals).astype(limits.dtype)
    np.testing.assert_allclose(output.ravel(), expected, 4 * limits.eps, limits.tiny)


@pytest.mark.parametrize("kind", [(I16,), (QI16, 0.5)], ids=lambda kind: kind[0])
@pytest.mark.parametrize("nchw", [False, True])
def test_int16_moves_in_blocks(device, kind, nchw):
    def laid_out(images):
        return np.array(images, np.int16).transpose((0, 3, 1, 2) if nchw else (0, 1, 2, 3))

    def pixel(n, y, x):
        number = n * 8 + y * 4 + x
        return [-32768 + number, 32767 - number]

    def grid(batch, height, width, make):
        return [
            [[make(n, y, x) for x in range(width)] for y in range(height)] for n in range(batch)
        ]

    def deepened(n, y, x):
        return [v for dy in (0, 1) for dx in (0, 1) for v in pixel(n, 2 * y + dy, 2 * x + dx)]

    images = laid_out(grid(6, 2, 4, pixel))
    builder = Builder(extended=True)
    source = builder.input(images.shape, *kind)
    model = builder.model(
        builder.op("SPACE_TO_DEPTH", source, 2, nchw),
        builder.op("BATCH_TO_SPACE_ND", source, [2, 3], nchw),
    )
    deep, wide = device.prepare(model).execute([images])
    assert deep.tolist() == laid_out(grid(6, 1, 2, deepened)).tolist()
    spread = grid(1, 4, 12, lambda n, y, x: pixel(y % 2 * 3 + x % 3, y // 2, x // 3))
    assert wide.tolist() == laid_out(spread).tolist()


@pytest.mark.parametrize(
    ("extended", "name", "row", "message"),
    [
        (False, "SATURATING_ADD", [(I32,)] * 3, 'needs "extended"'),
        (False, "MAXIMUM", [(F32,)] * 3, "it has 3 inputs, but takes 2"),
        (True, "ADD", [(U8,), (I16,), (U8,)], "does not take"),
        (True, "SATURATING_SUB", [(QI16, 1.0), (I16,), (I16,)], "does not take"),
        (True, "SQUARED_DIFFERENCE", [(QI16, 1.0), (QI16, 1.0), (QI16, 2**-29)], "at most 2\\^28"),
    ],
)
def test_refusals(reference, extended, name, row, message):
    builder = Builder(extended)
    inputs = [builder.input([1], *operand) for operand in row[:2]]
    with refused(message):
        reference.prepare(builder.model(builder.op(name, *inputs, NONE, to=row[2])))


@pytest.mark.parametrize("backend", ["reference", "opencl"])
@pytest.mark.parametrize(
    ("name", "kind", "finest"),
    [("SQUARED_DIFFERENCE", QI16, 2**-28), ("SUB", QI16, 2**-12), ("SUB", QI8, 2**-17)],
)
def test_the_finest_output_scales(request, backend, name, kind, finest):
    row = [(kind, 1.0, 0), (kind, 1 - 3 * 2**-21, 0), (kind, finest, 0)]
    check_integers(request.getfixturevalue(backend), row, [(name, NONE)])
