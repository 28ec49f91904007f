"""A sample of every kind of kernel, within other devices' limits.

`scripts/check_other_opencl.sh` runs it on other vendors' compilers too.
"""

import numpy as np
import pytest

import nndriver
from nndriver.model.narrow import Encoding
from nndriver_opencl.runtime import workload
from tests.backends.opencl.layers import KINDS, conv, depthwise
from tests.backends.opencl.stateful_graphs import floats
from tests.backends.opencl.transformers import (
    Matrix,
    attention,
    check,
    graph_of,
    layer_norm,
    rms_norm,
)
from tests.support.models import Builder, assert_matches_reference, negation, noise, refused

LIKE_A_MALI = {
    "is_gpu": True,
    "compute_units": 4,
    "local_bytes": 2**15,
    "simd_width": 16,
    "divides_exactly": False,
    "has_ptx": False,
    "has_tensor_cores": False,
    "resident_groups": 0,
}


@pytest.fixture
def small_gpu(opencl, opencl_backend, change_hardware):
    largest = min(opencl_backend.opencl.hardware.max_group_size, 64)
    change_hardware(**LIKE_A_MALI, max_group_size=largest)
    return opencl


def block(kind):
    b = Builder()
    wide = conv(b, b.input([1, 9, 11, 12], *kind), 12, 40, size=(3, 3))
    return b.model(conv(b, depthwise(b, wide, 40), 40, 22))


def assert_within(workloads, threads):
    assert max(x.group_size for each in workloads for x in each.loaded.plan.launches) <= threads


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_convolutions(small_gpu, reference, workloads, kind):
    assert_matches_reference(small_gpu, reference, block(kind))
    assert_within(workloads, 64)


def test_rows_that_a_group_shares(small_gpu, reference):
    b = Builder()
    x = b.input([2, 1001])
    model = b.model(b.op("SOFTMAX", x, 1.0), b.op("MEAN", x, [1], 0))
    assert_matches_reference(small_gpu, reference, model)


@pytest.mark.parametrize("half", [False, True])
def test_transformer_layers(small_gpu, opencl_backend, half):
    matrix = Matrix(Encoding.INT4, 45, 192, 6)

    def layers(n, one, many, long, queries, keys):
        products = matrix.times(n, rms_norm(n, one)), matrix.times(n, many)
        return [*products, layer_norm(n, long), attention(n, queries, keys, keys)]

    shapes = (1, 192), (19, 192), (1, 1028), (1, 9, 2, 64), (1, 70, 2, 64)
    check(opencl_backend, graph_of(layers, *(floats(*each) for each in shapes), half=half))


@pytest.mark.parametrize("error", [-3, 0, 3])
def test_a_rough_division_still_rounds_to_the_right_integer(
    small_gpu, opencl_backend, reference, monkeypatch, error
):
    compiler, estimate = opencl_backend.opencl.compiler, "estimate = top / bottom"
    rough, programs = f"estimate = as_float(as_int(top / bottom) + {error})", compiler.programs

    def roughly(sources):
        changed = {each: each.replace(estimate, rough) for each in sources}
        assert all(rough in each for each in changed.values())
        built = programs(changed.values())
        return {source: built[each] for source, each in changed.items()}

    monkeypatch.setattr(compiler, "programs", roughly)
    # Without 0, whose neighbours are subnormal. OpenCL lets a device read those as zero.
    scale, steps = np.float32(0.3), np.float32([*range(-512, 0), *range(1, 513)])
    divisors = np.tile(np.abs(noise(steps.shape)) + scale, 3)

    def around(values):
        return np.concatenate([np.nextafter(values, -np.inf), values, np.nextafter(values, np.inf)])

    inputs = [around((steps / 4 + 0.5) * scale), around(steps * divisors[: steps.size]), divisors]
    b = Builder(extended=True)
    ties, top, bottom = (b.input(each.shape) for each in inputs)
    quantized = b.op("QUANTIZE", ties, to=("TENSOR_QUANT8_ASYMM", float(scale), 128))
    model = b.model(quantized, b.op("FLOOR_DIV", top, bottom))
    ours, wanted = (each.prepare(model).execute(inputs) for each in (small_gpu, reference))
    np.testing.assert_equal(ours, wanted)


def test_a_plan_is_made_again_if_a_built_kernel_allows_a_smaller_group(
    small_gpu, reference, workloads, monkeypatch
):
    monkeypatch.setattr(workload, "largest_group", lambda *_: 16)
    assert_matches_reference(small_gpu, reference, block(next(iter(KINDS.values()))))
    assert_within(workloads, 16)


def test_no_buffer_is_larger_than_the_device_allows(opencl, opencl_backend, change_hardware):
    change_hardware(buffer_bytes=4096)
    assert opencl.get_supported_operations(negation((1025,))) == [False]
    with pytest.raises(
        nndriver.DriverError, match="a run would take a buffer of .* allows is 4096"
    ):
        opencl.prepare(negation((1024,)))
    with refused("a tensor would take a buffer of 8192 bytes", "RESOURCE_EXHAUSTED_PERSISTENT"):
        opencl_backend.device_tensor(np.dtype(np.float32), (2048,))
