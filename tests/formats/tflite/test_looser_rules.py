"""What LiteRT takes and the HAL's rules forbid, against LiteRT's reference kernels."""

import numpy as np
import pytest

import nndriver
from tests.support.litert import run_litert
from tests.support.models import refused
from tests.support.nets import (
    BOOL,
    FLOAT,
    INT8,
    INT16,
    INT32,
    UINT8,
    VALID,
    built,
    check_against_litert,
)

WIDE_PROBABILITIES = (np.int16, 2**-16, -(2**15))


def reduced(name, shape, axes, kind=FLOAT):
    return lambda n: n.op(name, n.input(shape, kind), axes, table="Reducer", keepDims=False)


def reshaped(shape, wanted):
    return lambda n: n.op("RESHAPE", n.input(shape), wanted)


def pooled(name, shape, size, stride, kind=FLOAT):
    return lambda n: n.pool(name, n.input(shape, kind), (size, size), stride, VALID)


def nearest(size, kind=FLOAT):
    options = {"table": "ResizeNearestNeighbor", "alignCorners": True, "halfPixelCenters": True}
    return lambda n: n.op("RESIZE_NEAREST_NEIGHBOR", n.input((1, 4, 5, 2), kind), size, **options)


def wide_softmax(kind):
    options = {"table": "Softmax", "beta": 1.0, "to": WIDE_PROBABILITIES}
    return lambda n: n.op("SOFTMAX", n.input((40, 11), kind), **options)


def scalar_axis_in_branch(n):
    body = n.subgraph(lambda b: b.op("SUM", b.input((2, 3)), b.input((), INT32), table="Reducer"))
    inputs = n.input((1,), BOOL), n.input((2, 3)), n.input((), INT32, 1)
    return n.op("IF", *inputs, to=FLOAT, table="If", thenSubgraphIndex=body, elseSubgraphIndex=body)


CASES = {
    "reshape of nothing": reshaped((0, 2, 2), [0, -1]),
    "reshape of nothing, with a rest": reshaped((3, 0, 5), [-1, 2, 0]),
    "reshape of nothing into rows": reshaped((0, 6), [-1, 3]),
    "mean of nothing": reduced("MEAN", (2, 0, 3), [1]),
    "mean of nothing, to a scalar": reduced("MEAN", (0,), [0]),
    "mean of nothing, quantized": reduced("MEAN", (2, 0), [1], INT8),
    "mean of nothing, used again": lambda n: n.binary(
        "ADD", reduced("MEAN", (0, 3), [0])(n), n.input((2, 3))
    ),
    **{
        f"{name} of a scalar": reduced(name, (), [0])
        for name in ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_PROD")
    },
    "sum of an integer scalar, on other axes": reduced("SUM", (), [-1, 3], INT32),
    "max pool past the image": pooled("MAX_POOL_2D", (1, 1, 4, 3), 2, 2),
    "average pool well past the image": pooled("AVERAGE_POOL_2D", (1, 4, 1, 3), 4, 2, INT8),
    "pool two strides past the image": pooled("MAX_POOL_2D", (1, 1, 6, 3), 3, 1),
    "pool two strides past the width": pooled("MAX_POOL_2D", (1, 6, 1, 3), 3, 1),
    "pool of an empty image": lambda n: n.pool("MAX_POOL_2D", n.input((1, 0, 4, 3)), (3, 3)),
    "convolution past the image": lambda n: n.conv(
        n.input((1, 2, 5, 3)), (4, 3, 3, 3), padding=VALID
    ),
    "depthwise past the image": lambda n: n.depthwise(
        n.input((1, 5, 2, 4)), (3, 3, 4), padding=VALID
    ),
    "sum after a pool past the image": lambda n: n.op(
        "SUM", pooled("MAX_POOL_2D", (1, 1, 4, 3), 2, 2)(n), [1, 2], table="Reducer"
    ),
    "largest of nothing": reduced("REDUCE_MAX", (2, 0), [1]),
    "least of nothing": reduced("REDUCE_MIN", (0, 3), [0]),
    "product of nothing": lambda n: n.op(
        "BATCH_MATMUL", n.input((2, 3, 0)), n.input((2, 0, 4)), table="BatchMatMul"
    ),
    "dense layer on nothing": lambda n: n.op(
        "FULLY_CONNECTED", n.input((2, 3, 0)), np.zeros((4, 0)), None, table="FullyConnected"
    ),
    "resize to nothing": lambda n: n.op(
        "RESIZE_NEAREST_NEIGHBOR", n.input((1, 0, 4, 2)), [0, 8], table="ResizeNearestNeighbor"
    ),
    **{
        f"softmax with a beta of {beta}": lambda n, beta=beta: n.op(
            "SOFTMAX", n.input((3, 5)), table="Softmax", beta=beta
        )
        for beta in (0.0, -2.0)
    },
    "a scalar axis that a branch is given": scalar_axis_in_branch,
    "nearest with both flags": nearest([7, 3]),
    "nearest with both flags, to one row": nearest([1, 9], UINT8),
    "int8 softmax to int16": wide_softmax(INT8),
    "uint8 softmax to int16": wide_softmax(UINT8),
}


@pytest.mark.parametrize("name", CASES)
def test_each_backend(device, name):
    check_against_litert(device, CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_the_file_as_a_whole(name):
    check_against_litert(nndriver.open("litert"), CASES[name])


def test_a_window_past_an_image_whose_size_arrives_late():
    content, _ = built(pooled("MAX_POOL_2D", (1, -1, -1, 3), 2, 2))
    prepared = nndriver.open("litert").prepare(nndriver.Model.from_tflite(content))
    for height in (6, 1, 4):
        image = np.arange(height * 12, dtype=np.float32).reshape(1, height, 4, 3)
        (output,), (wanted,) = prepared.execute([image]), run_litert(content, [image])
        assert output.shape == (1, height // 2, 2, 3) and np.array_equal(output, wanted)


def test_an_int16_zero_point_at_an_input_is_left_to_litert():
    kind = (np.int16, INT16[1], 100)
    prepared, _ = check_against_litert(
        nndriver.open("reference,litert"), lambda n: n.op("RESHAPE", n.input((2, 3), kind), [6])
    )
    assert (prepared.placement, prepared.inputs[0].zero_point) == (["litert"], 100)


def test_zero_points_by_channel_at_an_input_are_left_to_litert():
    kind = (np.uint8, [0.1, 0.2, 0.3], 7)
    prepared, _ = check_against_litert(
        nndriver.open("reference,litert"),
        lambda n: n.op("DEQUANTIZE", n.input((3, 4), kind), to=FLOAT),
    )
    assert prepared.placement == ["litert"]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda n: n.conv(n.input((1, 1, 5, 3)), (4, 3, 3, 3), padding=VALID), "does not fit"),
        (reduced("SUM", (3,), [1]), "out of range"),
        (
            lambda n: n.op(
                "RESIZE_BILINEAR",
                n.input((1, 4, 5, 2)),
                [7, 3],
                table="ResizeBilinear",
                alignCorners=True,
                halfPixelCenters=True,
            ),
            "exclude each other",
        ),
    ],
)
def test_what_litert_refuses_stays_refused(reference, build, cause):
    content, inputs = built(build)
    with pytest.raises((RuntimeError, ValueError)):
        run_litert(content, inputs)
    with refused(cause):
        reference.prepare(nndriver.Model.from_tflite(content)).execute(inputs)
