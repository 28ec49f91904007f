"""A batch-1 model at a larger batch: each row as if it ran alone, or a refusal."""

from pathlib import Path

import numpy as np
import pytest

import nndriver
from tests.support.messages import decode_model, encode_model
from tests.support.models import (
    F32,
    I32,
    NONE,
    QI8,
    SAME,
    VALID,
    Builder,
    assert_agree,
    noise,
    refused,
)

DIGITS = Path(nndriver.__file__).parent / "demo/digits.tflite"
IMAGE = (1, 4, 6, 2)


def weights(b, *shape):
    return b.constant(noise(shape))


def convolved(b, x):
    return b.op("CONV_2D", x, weights(b, 3, 2, 2, 2), weights(b, 3), SAME, 1, 1, NONE)


def dense(b, x, depth):
    return b.op("FULLY_CONNECTED", x, weights(b, 5, depth), weights(b, 5), NONE)


def dilated(b, x):
    spread = b.op("SPACE_TO_BATCH_ND", x, [2, 2], [[0, 0], [0, 0]])
    return b.op("BATCH_TO_SPACE_ND", convolved(b, spread), [2, 2])


def flattened_by_its_shape(b, x):
    first = b.op("STRIDED_SLICE", b.op("SHAPE", x, to=(I32,)), [0], [1], [1], 0, 0, 0)
    return b.op("RESHAPE", x, b.op("CONCATENATION", first, b.constant([-1], I32), 0))


def time_major(b, x):
    steps = b.op("TRANSPOSE", b.op("RESHAPE", x, [1, 4, 12]), [1, 0, 2])
    mixed = b.op("RESHAPE", dense(b, b.op("RESHAPE", steps, [4, 12]), 12), [4, 1, 5])
    return b.op("TRANSPOSE", b.op("SOFTMAX", mixed, 1.0, 0), [1, 0, 2])


def hybrid(b, x):
    stored = b.constant(noise((5, 48), np.int8), QI8, 0.01)
    return b.op("FULLY_CONNECTED", x, stored, weights(b, 5), NONE)


def transposed(b, x):
    filters = weights(b, 3, 2, 2, 2), weights(b, 3)
    return b.op("TRANSPOSE_CONV_2D", x, *filters, [1, 8, 12, 3], VALID, 2, 2, NONE, False)


def batch_on_second_axis(b, x):
    moved = b.op("TRANSPOSE", b.op("RESHAPE", x, [1, 1, 48]), [1, 0, 2])
    return b.op("MEAN", moved, [0], 0)


def looked_up(b, x):
    indexes = b.op("RESHAPE", b.op("ARGMAX", x, 2, to=(I32,)), [1, 4, 2])
    return b.op("GATHER_ND", weights(b, 6, 6, 3), indexes)


def constant_on_the_left(b, x):
    product = b.op("BATCH_MATMUL", weights(b, 5, 12), b.op("RESHAPE", x, [4, 12]), False, True)
    return b.op("TRANSPOSE", b.op("RESHAPE", product, [5, 1, 4]), [1, 0, 2])


def normalized(b, x):
    """As PyTorch's layer norm is converted."""
    rows = b.op("RESHAPE", x, [1, 4, 12])
    return b.op("SUB", rows, b.op("RESHAPE", b.op("MEAN", rows, [0, -1], 0), [1, 4, 1]), NONE)


def heads_first(b, x):
    own = b.op("RESHAPE", b.op("MEAN", x, [1], 1), [1, 1, 12])
    summed = b.op("ADD", b.op("RESHAPE", x, [4, 1, 12]), own, NONE)
    return b.op("RESHAPE", b.op("MUL", summed, weights(b, 4, 1, 1), NONE), [1, 48])


def pooled(b, x):
    """Takes the row at the position of the largest mean."""
    largest = b.op("ARGMAX", b.op("MEAN", x, [2, 3], 0), 1, to=(I32,))
    pair = b.op("CONCATENATION", b.constant([[0]], I32), b.op("RESHAPE", largest, [1, 1]), 1)
    return b.op("GATHER_ND", x, pair)


def stack_times_matrix(b, x):
    stack, matrix = b.op("RESHAPE", x, [2, 2, 12]), b.op("RESHAPE", x, [4, 12])
    return b.op("RESHAPE", b.op("BATCH_MATMUL", stack, matrix, False, True), [1, 16])


INDEPENDENT = {
    "mean over the batch too": lambda b, x: b.op("MEAN", x, [0, 1], 1),
    "lower rank": lambda b, x: b.op("ADD", x, b.op("MEAN", x, [1, 2], 0), NONE),
    "index of 0": lambda b, x: b.op("GATHER_ND", x, b.constant([[[0, 3], [0, 1]]], I32)),
    **{each.__name__: each for each in (normalized, heads_first, pooled, stack_times_matrix)},
    "constant on the left": constant_on_the_left,
    "lookup": looked_up,
    "convolution": convolved,
    "flatten": lambda b, x: dense(b, b.op("RESHAPE", x, [1, 48]), 48),
    "implicit flatten": lambda b, x: dense(b, x, 48),
    "several rows each": lambda b, x: dense(b, x, 12),
    "free extent": lambda b, x: b.op("RESHAPE", x, [1, -1, 2]),
    "squeeze": lambda b, x: b.op("SQUEEZE", b.op("MEAN", x, [1, 2], 1), [0, 1, 2]),
    "softmax": lambda b, x: b.op("SOFTMAX", x, 1.0),
    "pad": lambda b, x: b.op("PAD", x, [[0, 0], [1, 0], [0, 2], [0, 0]]),
    "constant part": lambda b, x: b.op("CONCATENATION", weights(b, 1, 1, 6, 2), x, 1),
    "broadcast": lambda b, x: b.op("MUL", x, weights(b, 6, 1), NONE),
    "slice": lambda b, x: b.op("SLICE", x, [0, 1, 0, 0], [1, 2, -1, 1]),
    "strided": lambda b, x: b.op("STRIDED_SLICE", x, [0] * 4, [1, 4, 6, 2], [1, 2, 3, 1], 0, 0, 0),
    "resize": lambda b, x: b.op("RESIZE_BILINEAR", x, 5, 7),
    "nearest": lambda b, x: b.op("RESIZE_NEAREST_NEIGHBOR", x, 5, 7, False),
    "argmax": lambda b, x: b.op("ARGMAX", x, 2, to=(I32,)),
    "norm": lambda b, x: b.op("LAYER_NORM", x, weights(b, 2), weights(b, 2), 0.1),
    "shared mask": lambda b, x: b.op("ATTENTION", x, x, x, weights(b, 1, 6, 4, 4), 0.5),
    "own mask": lambda b, x: b.op(
        "ATTENTION",
        x,
        x,
        x,
        b.op("SLICE", b.op("RESHAPE", x, [1, 3, 4, 4]), [0] * 4, [1, 1, 4, 4]),
        0.5,
    ),
    "product": lambda b, x: b.op("BATCH_MATMUL", x, x, False, True),
    **{
        each.__name__: each
        for each in (dilated, flattened_by_its_shape, time_major, hybrid, transposed)
    },
    "batch on second axis": batch_on_second_axis,
}

MIXING = {
    "MEAN": lambda b, x: b.op("MEAN", x, [0], 1),
    "SOFTMAX": lambda b, x: b.op("SOFTMAX", x, 1.0, 0),
    "CONCATENATION": lambda b, x: b.op("CONCATENATION", x, x, 0),
    "PAD": lambda b, x: b.op("PAD", x, [[0, 1], [0, 0], [0, 0], [0, 0]]),
    "TILE": lambda b, x: b.op("TILE", x, [2, 1, 1, 1]),
    "REVERSE": lambda b, x: b.op("REVERSE", x, [0]),
    "GATHER": lambda b, x: b.op("GATHER", x, 0, b.constant([0], I32)),
    "GATHER_ND": lambda b, x: b.op("GATHER_ND", x, b.constant([[0]], I32)),
    "BATCH_MATMUL": lambda b, x: b.op(
        "BATCH_MATMUL", *[b.op("RESHAPE", x, [4, 12])] * 2, True, False
    ),
    "ADD": lambda b, x: b.op("ADD", x, b.op("TRANSPOSE", x, [1, 0, 2, 3]), NONE),
    "CONV_2D": lambda b, x: b.op("CONV_2D", x, x, weights(b, 1), SAME, 1, 1, NONE),
    "RMS_NORM": lambda b, x: b.op(
        "RMS_NORM", b.op("TRANSPOSE", x, [1, 2, 3, 0]), weights(b, 1), 0.1
    ),
    "ATTENTION": lambda b, x: b.op(
        "ATTENTION", *[b.op("TRANSPOSE", x, [1, 0, 2, 3])] * 3, weights(b, 1, 1, 1, 1), 0.5
    ),
    "CAST": lambda b, x: b.op("CAST", b.op("SHAPE", x, to=(I32,)), to=(F32,)),
}


def built(layers):
    b = Builder(extended=True)
    return b.model(layers(b, b.input(IMAGE)))


def assert_rows_run_alone(device, model, batched):
    alone = device.prepare(model)
    rows = [[noise((1, *x.shape[1:]), x.dtype, row) for x in alone.inputs] for row in range(3)]
    outputs = device.prepare(batched).execute([*map(np.concatenate, zip(*rows, strict=True))])
    assert_agree(outputs, [*map(np.concatenate, zip(*map(alone.execute, rows), strict=True))])


@pytest.mark.parametrize("name", INDEPENDENT)
def test_each_row_is_a_run_of_its_own(reference, name):
    model = built(INDEPENDENT[name])
    assert_rows_run_alone(reference, model, nndriver.with_batch(model, 3))


@pytest.mark.parametrize("name", MIXING)
def test_an_operation_that_would_mix_rows_is_named(reference, name):
    model = built(MIXING[name])
    reference.prepare(model)
    with refused(rf"cannot run at batch 3: operation \d \({name}\)"):
        nndriver.with_batch(model, 3)


@pytest.mark.parametrize(
    "layers",
    [
        INDEPENDENT["mean over the batch too"],
        lambda b, x: b.op("MUL", x, weights(b, 3, 1, 1, 1), NONE),
    ],
)
def test_what_a_model_does_along_a_free_first_axis_is_meant(layers):
    b = Builder(extended=True)
    with refused(r"operation 0 \((MEAN|MUL)\)"):
        nndriver.with_batch(b.model(layers(b, b.input((0, *IMAGE[1:])))), 3)


def test_a_refusal_counts_the_model_s_own_operations():
    with refused(r"operation 4 \(CUMSUM\)"):
        nndriver.with_batch(
            built(lambda b, x: b.op("CUMSUM", normalized(b, x), 0, False, False)), 3
        )


def test_a_batch_travels_to_a_service_and_never_runs_the_batch_1_file():
    model = nndriver.Model.load(DIGITS)
    arrived = decode_model(encode_model(nndriver.with_batch(model, 3)))
    device = nndriver.open(["litert"])
    assert device.prepare(arrived).inputs[0].shape[0] == 3
    assert_rows_run_alone(device, model, arrived)


def test_bad_requests():
    with refused("output 0: its first axis would not be the batch"):
        nndriver.with_batch(built(lambda b, x: b.op("TRANSPOSE", x, [1, 0, 2, 3])), 2)
    with refused(r"input 0 has the shape \[2, 4, 6, 2\]"):
        nndriver.with_batch(nndriver.with_batch(built(convolved), 2), 2)
    with refused("4 GiB"):
        nndriver.with_batch(built(convolved), 2**31)
    for batch in (0, 1.5, None):
        with refused("a batch must be 1 or more"):
            nndriver.with_batch(built(convolved), batch)
