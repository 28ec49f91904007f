"""Results worked out from the specification, on every backend."""

import numpy as np
import pytest

from nndriver.model.types import OperandType
from tests.support.models import F16, F32, I32, NONE, QI8, QU8, RELU1, SAME, Builder

INF, NAN = np.inf, np.nan
INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def case(name, tensors, parameters, expected, kind=(F32,), to=None):
    return pytest.param(name, tensors, parameters, expected, kind, to, id=f"{name}-{kind[0]}")


def image(rows):
    return np.array(rows)[None, :, :, None]


@pytest.mark.parametrize(
    ("name", "tensors", "parameters", "expected", "kind", "to"),
    [
        case("NEG", [[1.5, -2, INF]], [], [-1.5, 2, -INF]),
        case("NEG", [[3, INT_MIN]], [], [-3, INT_MIN], (I32,)),
        case("RSQRT", [[4, 0.25, 0, -1]], [], [0.5, 2, INF, NAN]),
        case("RSQRT", [[8, 32, 0]], [], [50, 25, 255], (QU8, 0.5), (QU8, 0.01)),
        case("ADD", [[[1], [-4]], [-0.5, 0.5]], [RELU1], [[0.5, 1], [-1, -1]]),
        case("ADD", [[INT_MAX], [1]], [NONE], [INT_MIN], (I32,)),
        case("ADD", [[60000], [60000]], [NONE], [INF], (F16,)),
        case("ADD", [[14, 250], [20, 250]], [NONE], [24, 255], (QU8, 0.5, 10)),
        case("SUB", [[5], [1, 2, 3]], [NONE], [4, 3, 2]),
        case("SUB", [[-100, 10], [100, 4]], [NONE], [-100, 3], (QI8, 1.0), (QI8, 2.0)),
        case("MUL", [[12, 6], [14, 16]], [NONE], [14, 0], (QU8, 0.5, 10)),
        case("DIV", [[1, -1, 0], [0, 4, 0]], [NONE], [INF, -0.25, NAN]),
        case("MINIMUM", [[10, 40], [20, 30]], [], [25, 65], (QU8, 1.0), (QU8, 0.5, 5)),
        case("POW", [[2, -2, 9, -8], [3, 3, 0.5, 0.5]], [], [8, -8, 3, NAN]),
        case("PRELU", [[[-2, -2], [3, 0]], [0.5, -1]], [], [[-1, 2], [3, 0]]),
        case("RELU", [[-1, 2, NAN, INF]], [], [0, 2, NAN, INF]),
        case("RELU6", [[0, 15, 99]], [], [10, 15, 22], (QU8, 0.5, 10)),
        case("LOGISTIC", [[0, -200, 200]], [], [0.5, 0, 1]),
        case("LOGISTIC", [[128, 0, 255]], [], [128, 0, 255], (QU8, 0.5, 128), (QU8, 1 / 256)),
        case("DEQUANTIZE", [[0, 255]], [], [-1.5, 126], (QU8, 0.5, 3), (F32,)),
        case("SOFTMAX", [[[1000, 1000], [0, -INF]]], [1.0], [[0.5, 0.5], [1, 0]]),
        case("SOFTMAX", [[[7, 7, 7, 7]]], [1.0], [[64] * 4], (QU8, 0.5), (QU8, 1 / 256)),
        case("MEAN", [[[1, 2], [3, 6]]], [[0, -2], 1], [[2, 4]]),
        case("MEAN", [[[1, 2], [3, 6]]], [[0, 1], 0], [3]),
        case("MEAN", [[60000] * 40], [[0], 0], [60000], (F16,)),
        case("PAD", [[[1, 2]]], [[[1, 0], [0, 1]]], [[9, 9, 9], [1, 2, 9]], (QU8, 1.0, 9)),
        case("PAD_V2", [[1]], [[[1, 2]], -INF], [-INF, 1, -INF, -INF]),
        case("CONCATENATION", [[[1], [2]], [[3, 4], [5, 6]]], [-1], [[1, 3, 4], [2, 5, 6]]),
        case("RESHAPE", [[1, 2, 3, 4]], [[-1, 2]], [[1, 2], [3, 4]]),
        case("TRANSPOSE", [[[1, 2, 3], [4, 5, 6]]], [[1, 0]], [[1, 4], [2, 5], [3, 6]]),
        case("SPACE_TO_DEPTH", [image([[1, 2], [3, 4]])], [2], [[[[1, 2, 3, 4]]]]),
        case("SPACE_TO_DEPTH", [[[[[1, 2], [3, 4]]]]], [2, True], [[[[1]], [[2]], [[3]], [[4]]]]),
        case("BATCH_TO_SPACE_ND", [np.arange(4).reshape(4, 1, 1, 1)], [[2, 2]], image([[0, 1], [2, 3]])),
        case("AVERAGE_POOL_2D", [image([[1, 3], [5, 7]])], [SAME, 1, 1, 2, 2, NONE], image([[4, 5], [6, 7]])),
        case("AVERAGE_POOL_2D", [image([[-1, -2]])], [SAME, 2, 1, 2, 1, NONE], image([[-2]]), (QI8, 1.0)),
        case("MAX_POOL_2D", [image([[-1, -3], [-5, -7]])], [SAME, 1, 1, 2, 2, NONE], image([[-1, -3], [-5, -7]])),
        case("L2_POOL_2D", [image([[1, 7]])], [SAME, 2, 1, 2, 1, NONE], image([[5]])),
        case("FULLY_CONNECTED", [[[1, 2]], [[3, 4], [5, 6]], [10, 20]], [NONE], [[21, 37]]),
        case("CONV_2D", [image([[1, 2, 3]]), image([[1, 10]]), [100]], [SAME, 1, 1, NONE, False, 2, 1], image([[120, 131, 102]])),
        case("DEPTHWISE_CONV_2D", [[[[[1, 2]]]], [[[[1, 2, 3, 4]]]], [0, 0, 0, 1]], [SAME, 1, 1, 2, NONE], [[[[1, 2, 6, 9]]]]),
    ],
)  # fmt: skip
def test_known_result(device, name, tensors, parameters, expected, kind, to):
    check(device, name, tensors, parameters, expected, kind, to)


@pytest.mark.parametrize("backend", ["reference", "opencl"])
@pytest.mark.parametrize(
    ("name", "tensors", "parameters", "expected", "kind", "to"),
    [
        case("DIV", [[5, -5, 5, INT_MIN], [2, 2, 0, -1]], [NONE], [2, -3, 0, INT_MIN], (I32,)),
        case("MAXIMUM", [[1, NAN, 3], [2, 0, NAN]], [], [2, NAN, NAN]),
        case("QUANTIZE", [[0.25, -0.25, 1e9, -INF, NAN]], [], [4, 2, 127, -128, 3], to=(QI8, 0.5, 3)),
        case("ARGMAX", [[[-0.0, 0, -1], [1, NAN, NAN]]], [1], [0, 1], to=(I32,)),
        case("CAST", [[NAN, 1e20, -2.7]], [], [0, INT_MAX, -2], to=(I32,)),
    ],
)  # fmt: skip
def test_where_litert_goes_its_own_way(
    request, backend, name, tensors, parameters, expected, kind, to
):
    check(request.getfixturevalue(backend), name, tensors, parameters, expected, kind, to)


def check(device, name, tensors, parameters, expected, kind, to):
    builder = Builder()
    arrays = [np.array(each, OperandType[kind[0]].dtype) for each in tensors]
    inputs = [builder.input(array.shape, *kind) for array in arrays]
    model = builder.model(builder.op(name, *inputs, *parameters, to=to))
    (output,) = device.prepare(model).execute(arrays)
    assert output.shape == np.shape(expected)
    np.testing.assert_allclose(output.astype(np.float64), expected, rtol=1e-6, atol=1e-30)
