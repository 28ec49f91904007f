"""Small .tflite files, against LiteRT's reference kernels."""

import numpy as np
import pytest

import nndriver
from nndriver.model.tflite.writer import TfliteWriter
from tests.support.litert import run_litert
from tests.support.models import assert_agree, noise, refused

WINDOW = {"strideW": 2, "strideH": 1, "fusedActivationFunction": 3}


def one_operator(name, shapes, constants=(), table=None, **options):
    writer = TfliteWriter()
    inputs, output = [writer.tensor(shape) for shape in shapes], writer.tensor(())
    operands = inputs + [-1 if each is None else writer.constant(each) for each in constants]
    writer.operator(name, operands, [output], table, **options)
    writer.set_boundary(inputs, [output])
    return writer.to_bytes(), [noise(shape, seed=i) for i, shape in enumerate(shapes)]


def check(device, content, inputs):
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    assert_agree(prepared.execute(inputs), run_litert(content, inputs))
    return prepared


@pytest.mark.parametrize(
    ("name", "shapes", "constants", "table", "options"),
    [
        ("SUB", [(), (2, 1, 3, 1, 2)], [], "Sub", {"fusedActivationFunction": 2}),
        ("CONV_2D", [(2, 7, 6, 3)], [noise((5, 2, 3, 3)), noise((5,))], "Conv2D", WINDOW),
        (
            "DEPTHWISE_CONV_2D",
            [(1, 7, 6, 3)],
            [noise((1, 2, 3, 6)), noise((6,))],
            "DepthwiseConv2D",
            {**WINDOW, "padding": 1, "dilationHFactor": 3, "depthMultiplier": 2},
        ),
        (
            "FULLY_CONNECTED",
            [(2, 3, 5)],
            [noise((4, 5)), None],
            "FullyConnected",
            {"keepNumDims": True},
        ),
        (
            "AVERAGE_POOL_2D",
            [(1, 5, 6, 2)],
            [],
            "Pool2D",
            {**WINDOW, "filterWidth": 3, "filterHeight": 2},
        ),
        ("MEAN", [(3, 4)], [np.int32([0, 1])], "Reducer", {}),
        ("RESHAPE", [(3, 4)], [], "Reshape", {"newShape": [2, -1]}),
        ("PADV2", [(2, 3)], [np.int32([[1, 0], [2, 1]]), np.array(7, np.float32)], None, {}),
        (
            "BATCH_TO_SPACE_ND",
            [(12, 2, 3, 2)],
            [np.int32([2, 3]), np.int32([[1, 0], [2, 1]])],
            None,
            {},
        ),
    ],
)
def test_options_are_carried_over(device, name, shapes, constants, table, options):
    check(device, *one_operator(name, shapes, constants, table, **options))


def test_half_precision_weights_are_folded(device):
    writer = TfliteWriter()
    x, weights, y = (writer.tensor((3,)) for _ in range(3))
    writer.operator("DEQUANTIZE", [writer.constant(noise((3,), np.float16))], [weights], version=3)
    writer.operator("MUL", [x, weights], [y], "Mul")
    writer.set_boundary([x], [y])
    assert len(check(device, writer.to_bytes(), [noise((3,))]).placement) == 1


def test_outputs_that_are_inputs_constants_or_repeated(device):
    writer = TfliteWriter()
    x, y, constant = writer.tensor((3,)), writer.tensor((3,)), writer.constant(noise((2,)))
    writer.operator("NEG", [x], [y])
    writer.set_boundary([x], [y, x, constant, y])
    check(device, writer.to_bytes(), [noise((3,))])


def test_an_unknown_operator_is_named(reference):
    model = nndriver.Model.from_tflite(one_operator("custom:Mystery", [(3,)])[0])
    assert reference.get_supported_operations(model) == [False]
    with refused("Mystery", "GENERAL_FAILURE"):
        reference.prepare(model)


def test_every_truncation_is_refused(reference):
    content, _ = one_operator(
        "CONV_2D", [(1, 3, 3, 1)], [noise((2, 1, 1, 1)), noise((2,))], "Conv2D", **WINDOW
    )
    for length in range(0, len(content) - 32, 7):
        with refused("not a .tflite|truncated"):
            reference.prepare(nndriver.Model.from_tflite(content[:length]))
