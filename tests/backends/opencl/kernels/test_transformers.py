"""Narrow weights, norms and attention, on sizes that divide no tile."""

import numpy as np
import pytest

from nndriver.graph.ir import OMITTED
from nndriver.model.narrow import Encoding
from nndriver.operators.attributes import Norm
from nndriver_opencl.kernels.operators import attention as attention_kernels
from nndriver_opencl.kernels.tiling.attention import QueryTile, TensorCoreTile
from nndriver_opencl.kernels.tiling.layouts import Tiling
from nndriver_reference import ReferenceBackend
from tests.backends.opencl.stateful_graphs import floats
from tests.backends.opencl.transformers import (
    Matrix,
    assert_decodes,
    attention,
    check,
    decoder,
    graph_of,
    integers,
    layer_norm,
    rms_norm,
    vector,
)
from tests.support.models import assert_agree, noise

pytestmark = pytest.mark.usefixtures("like_a_gpu")
on_tensor_cores = pytest.mark.usefixtures("with_tensor_cores")

MATRICES = {
    "int8": (Encoding.INT8, 70, 200),
    "uint8": (Encoding.UINT8, 37, 44, 1, True),
    "int4": (Encoding.INT4, 45, 192, 6),
    "uint4": (Encoding.UINT4, 33, 20, 1, True),
    "int2": (Encoding.INT2, 40, 96, 3, True),
    "float16": (Encoding.FLOAT16, 35, 68),
    "bfloat16": (Encoding.BFLOAT16, 6, 36),
}


@pytest.mark.parametrize(
    ("name", "rows"), [*zip(MATRICES, (1, 3, 6, 1, 2, 16, 1), strict=True), ("int4", 7)]
)
def test_every_kernel_reads_one_copy_of_the_weights(opencl_backend, name, rows):
    matrix = Matrix(*MATRICES[name])
    depth, bias = matrix.attributes.depth, vector(matrix.rows)

    def build(n, few, many, indexes):
        normal = rms_norm(n, few) if rows % 2 else few
        return (
            matrix.times(n, normal, bias),
            matrix.times(n, many, bias),
            matrix.rows_at(n, indexes),
        )

    graph = graph_of(build, floats(rows, depth), floats(19, depth), integers(3))
    inputs = [noise((rows, depth)), noise((19, depth)), np.int32([matrix.rows - 1, 0, 5])]
    plan = check(opencl_backend, graph, inputs).loaded.plan
    assert len(plan.kernels) == 3
    assert len(plan.weights) == (matrix.operands[0].nbytes >= 4096)


@pytest.mark.parametrize("name", ["int2", "float16"])
@on_tensor_cores
def test_narrow_weights_on_tensor_cores(opencl_backend, force_tiling, name):
    force_tiling(Tiling(2, 4, 8, 2, 2 if name == "int2" else 1, True))
    matrix = Matrix(*MATRICES[name])
    x = floats(19, matrix.attributes.depth)
    check(opencl_backend, graph_of(lambda n, x: [matrix.times(n, x)], x, half=True))


@pytest.mark.parametrize(("encoding", "is_stored"), [(Encoding.INT8, True), (Encoding.INT4, False)])
@on_tensor_cores
def test_tensor_cores_keep_float32_inputs_whole(opencl_backend, force_tiling, encoding, is_stored):
    force_tiling(Tiling(2, 4, 8, 1, 1, True) if is_stored else Tiling(4, 8, 8, 2, 1, True))
    matrix, x = Matrix(encoding, 37, 204), noise((19, 204))
    graph = graph_of(
        lambda n, x: [matrix.times(n, x if is_stored else n.apply("NEG", x))], floats(*x.shape)
    )
    workload, judge = opencl_backend.compile(graph), ReferenceBackend().compile(graph)
    assert "mma_halves(w" in workload.loaded.plan.launches[0].source
    x *= np.logspace(-30, 30, len(x), dtype=np.float32)[:, None]
    x[3], x[5, 7], x[6, 200], x[8, 0], x[9, 1] = 0, np.inf, -np.inf, np.nan, 1e6
    (rows,), (wanted,) = workload.run([x]), judge.run([x])
    assert_agree(rows, wanted)  # Each row at its own magnitude.


@pytest.mark.parametrize(
    ("matrix", "rows", "units"),
    [
        ((Encoding.INT8, 70, 244), 7, 132),
        ((Encoding.INT4, 120, 1024, 32), 13, 1),
        ((Encoding.FLOAT16, 250, 636), 16, 1),
    ],
)
@on_tensor_cores
def test_a_few_rows_on_tensor_cores(opencl_backend, change_hardware, matrix, rows, units):
    change_hardware(compute_units=units)
    matrix, bias = Matrix(*matrix), vector(matrix[1])
    x = floats(rows, matrix.attributes.depth)
    workload = check(
        opencl_backend, graph_of(lambda n, x: [matrix.times(n, rms_norm(n, x), bias)], x)
    )
    assert "mma_floats(w0" in workload.loaded.plan.launches[0].source


@on_tensor_cores
def test_a_few_rows_keep_their_float32_inputs_whole(opencl_backend):
    matrix, x = Matrix(Encoding.INT8, 37, 128), noise((11, 128))
    graph = graph_of(lambda n, x: [matrix.times(n, x)], floats(*x.shape))
    x *= np.logspace(-30, 30, len(x), dtype=np.float32)[:, None]
    x[3], x[5, 7], x[6, 100], x[8, 0], x[9, 1] = 0, np.inf, -np.inf, np.nan, 1e6
    check(opencl_backend, graph, [x])


def test_a_long_sum_takes_several_rounds_of_loads(opencl_backend, change_hardware):
    change_hardware(compute_units=1)
    matrix = Matrix(Encoding.INT4, 500, 736, 23)
    check(opencl_backend, graph_of(lambda n, x: [matrix.times(n, rms_norm(n, x))], floats(1, 736)))


def test_norms_keep_their_accuracy_far_from_zero(opencl_backend):
    def build(n, x, y):
        plain = n.add("RMS_NORM", [y, OMITTED], y, y.shape, Norm(0.1))
        return n.apply("ADD", layer_norm(n, n.apply("ADD", x, 20)), x), plain

    workload = check(opencl_backend, graph_of(build, floats(3, 1100), floats(700, 7)))
    assert len(workload.loaded.plan.kernels) == 2


def attended(backend, queries, keys, depth, value_depth, cap=0.0, half=False):
    """The first row's keys are all at the lowest float, and others have only early or late ones."""
    shapes = (2, queries, 4, depth), (2, keys, 2, depth), (2, keys, 2, value_depth)
    mask = noise((2, 1, queries, keys))
    mask[0, 0, 0], mask[1, 0, -1, :-3], mask[1, 0, 0, 2:] = np.finfo("f").min, -np.inf, -np.inf
    if not half:
        mask[0, 0, -1] = -np.inf
    inputs = [*(noise(each, seed=n) for n, each in enumerate(shapes)), mask]
    tensors = (floats(*each.shape) for each in inputs)
    graph = graph_of(lambda n, *all: [attention(n, *all, cap)], *tensors, half=half)
    return check(backend, graph, inputs).loaded.plan


def force_tile(monkeypatch, kind, group_size, *rest):
    def best_tile(shape, hardware, half):
        return kind(shape, hardware.group_size if hardware.persistent else group_size, *rest)

    monkeypatch.setattr(attention_kernels, "best_tile", best_tile)


@pytest.mark.parametrize(
    ("keys", "depth", "value_depth", "cap", "kernels"), [(5, 12, 136, 2.0, 1), (601, 64, 24, 0, 2)]
)
def test_few_queries(opencl_backend, keys, depth, value_depth, cap, kernels):
    assert len(attended(opencl_backend, 3, keys, depth, value_depth, cap).kernels) == kernels


@pytest.mark.parametrize("parts", [1, 2])
def test_heads_share_their_keys_where_they_outnumber_the_compute_units(
    opencl_backend, change_hardware, monkeypatch, parts
):
    change_hardware(is_gpu=True, compute_units=20, resident_groups=0)
    monkeypatch.setattr(attention_kernels, "key_parts", lambda *_: parts)
    assert attended(opencl_backend, 3, 301, 64, 24).launches[0].groups == 12 * parts


@pytest.mark.parametrize(
    ("tile", "value_depth", "parts"), [((64, 8, 4, 3, 2), 44, 1), ((64, 16, 4, 2, 1), 12, 3)]
)
def test_tiles_of_queries(opencl_backend, monkeypatch, tile, value_depth, parts):
    force_tile(monkeypatch, QueryTile, *tile)
    monkeypatch.setattr(attention_kernels, "key_parts", lambda *_: parts)
    attended(opencl_backend, 29, 70, 20, value_depth, cap=parts - 1)


@on_tensor_cores
def test_attention_on_tensor_cores(opencl_backend, monkeypatch):
    force_tile(monkeypatch, TensorCoreTile, 64, 4, 16, 4, 16)
    monkeypatch.setattr(attention_kernels, "key_parts", lambda *_: 2)
    attended(opencl_backend, 70, 150, 36, 12, half=True)


def test_a_prefill_writes_only_slices_of_its_caches(opencl_backend, change_hardware):
    change_hardware(resident_groups=0)
    plan = assert_decodes(opencl_backend, decoder(1, length=18)).loaded.plan
    assert all(each.is_patched and each.offset is None for each in plan.variables)
