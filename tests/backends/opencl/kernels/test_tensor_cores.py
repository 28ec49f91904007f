"""Tensor-core tilings and half precision. A device without `mma` runs a plain model of it."""

import re

import numpy as np
import pytest

from nndriver_opencl.kernels.tiling.layouts import Tiling
from tests.backends.opencl.layers import KINDS, conv, depthwise
from tests.support.models import F16, NONE, RELU6, Builder, assert_matches_reference, noise_for

# The fragments of mma.m16n8k16 and m16n8k32, as NVIDIA's PTX manual lays them out.
PLAIN_MMA = """
#define SHARE(low, high, terms) \\
    __local int16* lanes = (__local int16*)(tile + TILE_LENGTH) + thread / 32 * 32; \\
    barrier(CLK_LOCAL_MEM_FENCE); \\
    lanes[thread % 32] = (int16)(low, (int4)(high), terms, (int2)0, (int4)0); \\
    barrier(CLK_LOCAL_MEM_FENCE);
#define COLUMN(name, kind, DOT) \\
static __attribute__((noinline)) kind name(__local int16* lanes, uint lane, uint odd) { \\
    kind sum = 0; \\
    for (int t = 0; t < 4; ++t) { \\
        const int16 a = lanes[lane / 4 * 4 + t], b = lanes[(lane % 4 * 2 + odd) * 4 + t]; \\
        sum += (kind)(DOT(a.s0, b.s8), DOT(a.s1, b.s8), DOT(a.s4, b.s8), DOT(a.s5, b.s8)) \\
             + (kind)(DOT(a.s2, b.s9), DOT(a.s3, b.s9), DOT(a.s6, b.s9), DOT(a.s7, b.s9)); \\
    } \\
    return sum; }
#define HALVES(a, b) dot(from_half2(a), from_half2(b))
#define BYTES(a, b) dot_bytes(a, b, 0)
COLUMN(of_halves, float4, HALVES)
COLUMN(of_bytes, int4, BYTES)
#define ADD(of, even, odd, part) \\
    *(even) += of(lanes, thread % 32, 0)part; *(odd) += of(lanes, thread % 32, 1)part;
#define mma_halves(low, high, terms, e, o) { SHARE(low, high, terms) ADD(of_halves, e, o,) }
#define mma_bytes(low, high, terms, e, o) { SHARE(low, high, terms) ADD(of_bytes, e, o,) }
#define add_row_sums(terms, e, o) { SHARE((int4)0x01010101, 0, terms) ADD(of_bytes, e, o, .x) }
"""


def with_plain_mma(source):
    if "long4 tile" not in source:
        return source[: source.index("#define MMA(")] + source[source.index("#define OWN") :]
    length = re.search(r"long4 tile\[(\d+)\]", source)[1]
    source = source.replace(f"tile[{length}]", f"tile[{length} + 512]")
    start, end = source.index("#define MMA("), source.index("#define OWN")
    return source[:start] + PLAIN_MMA.replace("TILE_LENGTH", length) + source[end:]


@pytest.fixture
def with_tensor_cores(like_a_gpu, opencl_backend, change_hardware, monkeypatch):
    device = opencl_backend.opencl
    if not device.hardware.has_tensor_cores:
        change_hardware(has_tensor_cores=True)
        build = device.compiler._build
        monkeypatch.setattr(device.compiler, "_build", lambda text: build(with_plain_mma(text)))
    return like_a_gpu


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
