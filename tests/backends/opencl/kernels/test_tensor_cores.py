"""Tensor-core tilings and half precision. A device without `mma` runs a plain model of it."""

from dataclasses import replace

import numpy as np
import pytest

from nndriver_opencl.kernels.tiling.layouts import Layout, Tiling
from tests.backends.opencl.layers import KINDS, conv, depthwise
from tests.support.models import F16, NONE, RELU6, Builder, assert_matches_reference, noise_for


@pytest.mark.parametrize(
    ("kind", "tiling", "depth", "channels", "options"),
    [
        ((F16,), Tiling(2, 8, 8, 2, 1, True), 72, 58, {"size": (3, 2), "stride": 2}),
        ((F16,), Tiling(4, 4, 8, 1, 2, True), 3, 90, {"size": (3, 3)}),
        (KINDS["int8"], Tiling(4, 4, 16, 1, 1, True), 48, 90, {"size": (1, 3), "dilation": 2}),
        (KINDS["uint8"], Tiling(2, 8, 8, 2, 1, True), 44, 27, {"size": (2, 2)}),
    ],
)
def test_tilings(
    with_tensor_cores,
    reference,
    force_tiling,
    either_layout,
    kind,
    tiling,
    depth,
    channels,
    options,
):
    force_tiling(tiling)
    b = Builder()
    model = b.model(conv(b, b.input([2, 7, 5, depth], *kind), depth, channels, **options))
    assert_matches_reference(with_tensor_cores, reference, model)


@pytest.mark.parametrize(
    ("kind", "tiling", "depth", "size"),
    [
        ((F16,), Tiling(4, 4, 8, 2, 1, True), 72, (3, 3)),
        ((F16,), Tiling(2, 8, 8, 1, 2, True), 40, (1, 1)),
        ((F16,), Tiling(4, 8, 4, 4, 1, True), 72, (3, 3)),
        ((F16,), Tiling(2, 4, 4, 6, 1, True), 136, (1, 1)),
        (KINDS["uint8"], Tiling(8, 4, 8, 2, 1, True), 80, (3, 2)),
        (KINDS["int8"], Tiling(2, 8, 8, 1, 1, True), 48, (1, 1)),
    ],
)
def test_terms_that_go_straight_to_registers(
    with_tensor_cores,
    reference,
    force_tiling,
    monkeypatch,
    either_layout,
    kind,
    tiling,
    depth,
    size,
):
    """Only a persistent kernel's steps load them so by default."""
    made, make = [], Layout.__init__

    def as_in_a_step(layout, shape, tiling, hardware):
        small = replace(hardware, persistent=True, persistent_group_size=tiling.threads)
        make(layout, replace(shape, persistent=True), tiling, small)
        made.append(layout.is_direct)

    monkeypatch.setattr(Layout, "__init__", as_in_a_step)
    force_tiling(tiling)
    b = Builder()
    model = b.model(conv(b, b.input([2, 7, 5, depth], *kind), depth, 58, size))
    assert_matches_reference(with_tensor_cores, reference, model)
    assert made == [True]


def relative_error(prepared, reference, model):
    inputs = noise_for(prepared)
    (output,), (expected,) = prepared.execute(inputs), reference.prepare(model).execute(inputs)
    assert output.dtype == np.float32
    return np.linalg.norm(output - expected) / np.linalg.norm(expected)


def test_half_precision_is_used_only_when_asked_for(opencl, reference, workloads):
    b = Builder()
    x = conv(b, b.input([1, 12, 12, 3]), 3, 32, (3, 3), activation=RELU6)
    y = b.op("RESHAPE", conv(b, depthwise(b, x, 32), 32, 32), [1, 12, 12, 32])
    model = b.model(b.op("RESHAPE", conv(b, b.op("ADD", x, y, NONE), 32, 6), [1, -1]))
    assert relative_error(opencl.prepare(model), reference, model) < 1e-6
    assert 1e-5 < relative_error(opencl.prepare(model, half=True), reference, model) < 2e-3
    assert workloads[1].device_bytes < 0.7 * workloads[0].device_bytes


def test_half_precision_sums_in_float32(opencl):
    """A float16 sum of ones stops at 2,048."""
    b = Builder()
    weights, bias = b.constant(np.ones((8, 6000), np.float32)), b.constant(np.ones(8, np.float32))
    model = b.model(b.op("FULLY_CONNECTED", b.input([1, 6000]), weights, bias, NONE))
    (output,) = opencl.prepare(model, half=True).execute([np.ones((1, 6000), np.float32)])
    assert output.tolist() == [[6001] * 8]
