"""The extension's transformer layers, whole and as their decompositions."""

import numpy as np
import pytest

from nndriver.engine.device import LocalDevice
from nndriver.graph.decompositions import weight_only
from nndriver.graph.decompositions.registry import FALLBACKS
from nndriver.model.narrow import Encoding
from tests.support.backends import Picky
from tests.support.models import F32, I32, NONE, RELU, Builder, assert_agree, noise, refused


@pytest.fixture(params=["reference", "decomposed", "opencl", "litert"])
def anywhere(request):
    if request.param == "decomposed":
        return LocalDevice({"picky": Picky(refuses=FALLBACKS)})
    return request.getfixturevalue(request.param)


def omitted(b):
    return b.operand(F32, [], "NO_VALUE")


def check(device, model, inputs, expected):
    assert_agree(device.prepare(model).execute(inputs), [np.float32(expected)])


@pytest.mark.parametrize("affine", [False, True])
def test_norms(anywhere, affine):
    b, x, gain, bias = Builder(True), noise((2, 3, 20)) + 3, noise((20,)), noise((20,), seed=1)
    data = b.input(x.shape)
    given = [b.constant(each) if affine else omitted(b) for each in (gain, bias)]
    model = b.model(b.op("RMS_NORM", data, given[0], 0.5), b.op("LAYER_NORM", data, *given, 0.25))
    rms = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5)
    layer = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.25)
    expected = [rms * gain, layer * gain + bias] if affine else [rms, layer]
    assert_agree(anywhere.prepare(model).execute([x]), expected)


@pytest.mark.parametrize(("mask_shape", "cap"), [(None, 0.0), ((2, 1, 3, 7), 1.5)])
def test_attention(anywhere, mask_shape, cap):
    b, arrays = Builder(True), [noise(x) for x in ((2, 3, 6, 8), (2, 7, 2, 8), (2, 7, 2, 4))]
    queries, keys, values = arrays[0], *(np.repeat(each, 3, 2) for each in arrays[1:])
    scores = np.einsum("bthd,bshd->bhts", queries, keys) * 0.3
    scores = cap * np.tanh(scores / cap) if cap else scores
    if mask_shape:
        arrays.append(np.where(np.tri(3, 7, 2), noise(mask_shape), -np.inf))
        scores += arrays[3]
    shares = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    inputs = [b.input(each.shape) for each in arrays] + ([] if mask_shape else [omitted(b)])
    model = b.model(b.op("ATTENTION", *inputs, 0.3, cap))
    check(anywhere, model, arrays, np.einsum("bhts,bshd->bthd", shares, values))


def test_an_update_s_starts_are_clamped_data(anywhere):
    b, operand, update = Builder(True), noise((3, 9, 4)), noise((1, 2, 4))
    inputs = b.input(operand.shape), b.input(update.shape), b.input([3], I32)
    prepared = anywhere.prepare(b.model(b.op("DYNAMIC_UPDATE_SLICE", *inputs)))
    for starts, (row, column) in [([1, 3, 0], (1, 3)), ([-(2**31), 2**31 - 1, 5], (0, 7))]:
        expected = operand.copy()
        expected[row, column : column + 2] = update[0]
        (result,) = prepared.execute([operand, update, np.int32(starts)])
        np.testing.assert_array_equal(result, expected)


def test_a_new_position_compiles_nothing():
    b, backend = Builder(True), Picky()
    model = b.model(b.op("DYNAMIC_UPDATE_SLICE", b.input([5]), b.input([1]), b.input([1], I32)))
    prepared = LocalDevice({"picky": backend}).prepare(model)
    for start in range(3):
        prepared.execute([noise((5,)), noise((1,)), np.int32([start])])
    assert backend.compiled == [["DYNAMIC_UPDATE_SLICE"]]


def int4_operands(b, scales=((0.5, 2), (1, -1))):
    """Two rows of [1, -2, 7, -8] and [0, 3, -1, 4], in blocks of two."""
    weights = b.constant([[0xE1, 0x87], [0x30, 0x4F]], "TENSOR_UINT8")
    return weights, b.constant(scales), b.constant(np.ones_like(scales))


INT4_VALUES = np.float32([[0, -1.5, 12, -18], [-1, 2, 2, -3]])


def int4_layer(b, activation=NONE, depth=4, **options):
    inputs = b.input([3, 4]), *int4_operands(b, **options), b.constant([1, -1])
    code = Encoding.INT4.code
    return b.model(b.op("WEIGHT_ONLY_FULLY_CONNECTED", *inputs, code, depth, activation, False))


def test_a_weight_only_layer(anywhere):
    x = noise((3, 4))
    expected = np.maximum(x @ INT4_VALUES.T + [1, -1], 0)
    check(anywhere, int4_layer(Builder(True), RELU), [x], expected)


def test_a_weight_only_gather(anywhere):
    b = Builder(True)
    inputs = b.input([1, 3], I32), *int4_operands(b), Encoding.INT4.code, 4
    model = b.model(b.op("WEIGHT_ONLY_GATHER", *inputs, to=(F32,)))
    check(anywhere, model, [np.int32([[1, 0, 1]])], INT4_VALUES[None, [1, 0, 1]])


def test_weights_are_widened_only_when_a_refused_layer_is_compiled(monkeypatch):
    widened, widen = [], weight_only.widen
    monkeypatch.setattr(weight_only, "widen", lambda *x: widened.append(1) or widen(*x))
    whole, apart, model = Picky(), Picky(refuses=FALLBACKS), int4_layer(Builder(True))
    LocalDevice({"whole": whole}).prepare(model)
    assert LocalDevice({"apart": apart}).get_supported_operations(model) == [True]
    assert (whole.compiled, widened) == ([["WEIGHT_ONLY_FULLY_CONNECTED"]], [])
    assert LocalDevice({"apart": apart, "whole": whole}).prepare(model).placement == ["apart"]
    assert "FULLY_CONNECTED" in apart.compiled[0] and widened == [1]


def test_a_backend_that_takes_neither_form_is_passed_over():
    neither = Picky(refuses=[*FALLBACKS, "FULLY_CONNECTED"])
    device = LocalDevice({"neither": neither, "whole": Picky()})
    assert device.prepare(int4_layer(Builder(True))).placement == ["whole"]


def attention_of(b, *shapes):
    return b.model(b.op("ATTENTION", *map(b.input, shapes), 1.0))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b: int4_layer(b, depth=6), "with 3 columns"),
        (lambda b: int4_layer(b, scales=np.ones((2, 3))), "do not divide 2 rows of 4"),
        (lambda b: b.model(b.op("RMS_NORM", b.input([2, 3]), b.input([2]), 0.1)), "the gain has"),
        (lambda b: attention_of(b, [1, 2, 3, 4], *[[1, 5, 2, 4]] * 2, [1] * 4), "do not fit keys"),
        (lambda b: attention_of(b, *[[1, 5, 2, 4]] * 3, [1, 1, 2, 5]), "does not broadcast"),
        (
            lambda b: b.model(b.op("DYNAMIC_UPDATE_SLICE", b.input([2]), b.input([3]), [0])),
            "does not fit in",
        ),
    ],
)
def test_operands_that_do_not_fit(reference, build, message):
    with refused(message):
        reference.prepare(build(Builder(True)))
