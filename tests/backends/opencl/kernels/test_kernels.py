"""Kernels against the reference, on sizes that do not divide their tiles."""

import numpy as np
import pytest

from nndriver_opencl.kernels.operators import depthwise as depthwise_codegen
from nndriver_opencl.kernels.tiling.layouts import Tiling
from tests.backends.opencl.layers import KINDS, conv, depthwise
from tests.support.models import (
    F16,
    I32,
    NONE,
    QU8,
    RELU6,
    SAME,
    Builder,
    assert_matches_reference,
    noise,
)

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@every_kind
@pytest.mark.parametrize(
    ("tiling", "depth", "channels", "options"),
    [
        (Tiling(1, 1, 1, 1), 3, 45, {"size": (3, 2), "stride": 2}),
        (Tiling(4, 2, 3, 4), 6, 22, {"size": (3, 3), "dilation": 2}),
        (Tiling(4, 4, 3, 1, 2), 20, 28, {}),
        (Tiling(8, 8, 4, 16), 300, 12, {"size": (1, 3)}),  # In several chunks and rounds.
        (Tiling(2, 2, 2, 4), 5, 7, {"size": (2, 2), "late": True}),
    ],
)
def test_convolution_tilings(
    like_a_gpu, reference, force_tiling, kind, tiling, depth, channels, options
):
    force_tiling(tiling)
    b = Builder()
    model = b.model(conv(b, b.input([2, 7, 5, depth], *kind), depth, channels, **options))
    assert assert_matches_reference(like_a_gpu, reference, model) == 1


@every_kind
@pytest.mark.parametrize(
    ("tiling", "shape", "options"),
    [
        (Tiling(4, 5, 2, 1), [2, 5, 12, 20], {}),  # Runs of four pixels.
        (Tiling(2, 3, 2, 3), [1, 7, 11, 28], {"stride": 2, "activation": RELU6}),
    ],
)
def test_depthwise_inside_a_product(
    like_a_gpu, reference, force_tiling, kind, tiling, shape, options
):
    force_tiling(tiling)
    b = Builder()
    model = b.model(conv(b, depthwise(b, b.input(shape, *kind), shape[3], **options), shape[3], 6))
    assert assert_matches_reference(like_a_gpu, reference, model) == 1


@every_kind
@pytest.mark.parametrize(
    ("columns", "depth", "options"),
    [
        (4, 8, {"stride": 2}),
        (2, 3, {"size": (2, 5), "dilation": 2}),
        (1, 1, {"multiplier": 32}),
    ],
)
def test_depthwise_tiles(opencl, reference, monkeypatch, kind, columns, depth, options):
    monkeypatch.setattr(depthwise_codegen, "default_columns", lambda *_: columns)
    b = Builder()
    model = b.model(depthwise(b, b.input([2, 6, 11, depth], *kind), depth, **options))
    assert_matches_reference(opencl, reference, model)


@every_kind
@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("MEAN", [2, 9, 7, 12], [[1, 2], 0]),
        ("MEAN", [5, 3, 1001], [[0, 2], 1]),
        ("AVERAGE_POOL_2D", [2, 9, 8, 6], [SAME, 2, 3, 5, 4, NONE]),
        ("MAX_POOL_2D", [1, 9, 8, 5], [SAME, 1, 2, 6, 6, NONE]),
        ("SOFTMAX", [3, 1001], [0.7]),
        ("SOFTMAX", [2, 11, 5], [1.0, 1]),
    ],
)
def test_shared_reductions(like_a_gpu, reference, kind, name, shape, parameters):
    b = Builder(extended=True)
    probabilities = (kind[0], 1 / 256, 0) if name == "SOFTMAX" and len(kind) > 1 else None
    model = b.model(b.op(name, b.input(shape, *kind), *parameters, to=probabilities))
    assert_matches_reference(like_a_gpu, reference, model)


def test_half_precision_layers(opencl, reference):
    b = Builder()
    model = b.model(conv(b, depthwise(b, b.input([1, 5, 5, 6], F16), 6), 6, 5))
    assert_matches_reference(opencl, reference, model)


@pytest.mark.parametrize("backend", ["reference", "opencl"])
def test_a_quantized_mean_whose_sum_passes_32_bits(request, backend):
    device = request.getfixturevalue(backend)
    b = Builder()
    model = b.model(b.op("MEAN", b.input([9_000_000], QU8, 0.5), [0], 0))
    assert device.prepare(model).execute([np.full(9_000_000, 254, np.uint8)])[0].tolist() == [254]


@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "MAXIMUM", "PRELU"])
def test_every_pair_of_quantized_inputs(opencl, reference, name):
    b, codes = Builder(), np.arange(256, dtype=np.uint8)
    inputs = b.input([256, 1], QU8, 0.031, 100), b.input([256], QU8, 0.017, 7)
    activation = [NONE] if name in ("ADD", "SUB", "MUL") else []
    model = b.model(b.op(name, *inputs, *activation, to=(QU8, 0.023, 60)))
    assert_matches_reference(opencl, reference, model, [codes[:, None], codes])


def test_an_infinity_stays_where_it_is(opencl, reference):
    """Padding and the ends of tiles must add zeros, and not zero times a neighbour."""
    b, x = Builder(), noise((1, 6, 6, 3))
    x[0, 0, 0, 0] = np.inf
    image = b.input(x.shape)
    model = b.model(conv(b, image, 3, 5, (3, 3)), depthwise(b, image, 3))
    assert_matches_reference(opencl, reference, model, [x])


@pytest.mark.parametrize("reduction", ["REDUCE_MAX", "REDUCE_MIN"])
@pytest.mark.parametrize(("name", "function"), [("NEG", np.negative), ("ABS", np.abs)])
def test_negated_integers_keep_their_sign_in_an_extreme(opencl, name, function, reduction):
    b, x = Builder(extended=True), noise((64, 7), np.int32)
    model = b.model(b.op(reduction, b.op(name, b.input(x.shape, I32)), [1], False))
    expected = function(x).max(1) if reduction == "REDUCE_MAX" else function(x).min(1)
    np.testing.assert_array_equal(opencl.prepare(model).execute([x])[0], expected)
