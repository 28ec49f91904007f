"""Weights are on the device once, are charged, and go with their last user."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import nndriver
from nndriver import budget, limits
from nndriver.backend import weights
from nndriver.backend.contract import DeviceType
from nndriver.backend.discovery import start_backends
from nndriver.graph.ir import OMITTED, Graph, Node, Tensor
from nndriver_opencl import backend
from nndriver_opencl.kernels import packing
from nndriver_opencl.kernels.tiling.layouts import Tiling
from tests.support.models import NONE, Builder, assert_agree, noise

FLOAT32 = np.dtype(np.float32)


def layers(*matrices, batch=1):
    """Fully connected layers that all read one input."""
    x = Tensor(FLOAT32, (batch, matrices[0].shape[1]))
    nodes = tuple(
        Node(
            "FULLY_CONNECTED",
            (x, Tensor(FLOAT32, each.shape, data=each), OMITTED),
            (Tensor(FLOAT32, (batch, len(each))),),
        )
        for each in matrices
    )
    return Graph((x,), nodes, tuple(node.output for node in nodes))


def check(workload, *matrices, batch=1):
    x = noise((batch, matrices[0].shape[1]))
    assert_agree(workload.run([x]), [np.float32(np.float64(x) @ each.T) for each in matrices])


@pytest.fixture
def uploaded(opencl_backend, monkeypatch):
    """The size of each piece that the store writes."""
    store, sizes = opencl_backend.opencl.weights, []
    write = store._write
    monkeypatch.setattr(store, "_write", lambda *a: sizes.append(a[2].nbytes) or write(*a))
    return sizes


def test_tilings_and_batch_sizes_share_a_large_weight(opencl_backend, force_tiling, uploaded):
    matrix, workloads = noise((1000, 540)), []
    tilings = {1: Tiling(1, 1, 2, 32), 3: Tiling(2, 2, 16, 2), 9: Tiling(4, 3, 5, 4, 2)}
    for batch, tiling in tilings.items():
        force_tiling(tiling)
        workloads.append(opencl_backend.compile(layers(matrix.copy(), batch=batch)))
        check(workloads[-1], matrix, batch=batch)
    assert sum(uploaded) == (1024 * 540 + 32 * 4) * 4


@pytest.mark.usefixtures("no_garbage")
def test_a_weight_is_freed_with_its_last_user(opencl_backend, uploaded):
    shared, first_own, second_own = (noise((1024, 512), seed=seed) for seed in range(3))
    start = budget.bytes_in_use()

    def matrices_held():
        return round((budget.bytes_in_use() - start) / shared.nbytes, 1)

    first = opencl_backend.compile(layers(shared, first_own))
    second = opencl_backend.compile(layers(second_own, shared))
    assert matrices_held() == sum(uploaded) // shared.nbytes == 3
    del first
    assert matrices_held() == 2
    check(second, second_own, shared)
    del second
    assert budget.bytes_in_use() == start


def test_a_cached_plan_holds_no_weights_and_packs_them_again(opencl, tmp_path, monkeypatch):
    monkeypatch.setenv("NNDRIVER_CACHE_DIR", str(tmp_path))
    matrix = noise((1024, 1024))
    start_backends("opencl")["opencl"].compile(layers(matrix))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.entry")) < matrix.nbytes / 4
    monkeypatch.delattr(backend, "schedule")
    check(start_backends("opencl")["opencl"].compile(layers(matrix.copy())), matrix)


@pytest.mark.parametrize("shape", [(2048, 1024), (6, 2**18)], ids=["wide", "deep"])
def test_the_host_holds_only_pieces(opencl_backend, monkeypatch, shape):
    for module in (weights, packing):
        monkeypatch.setattr(module, "PIECE_BYTES", 2**18)
    matrix = noise(shape[::-1]).T
    opencl_backend.compile(layers(matrix + 1))  # So that only the weights are new.
    tracemalloc.start()
    try:
        workload = opencl_backend.compile(layers(matrix))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < matrix.nbytes / 4
    x = np.float32(np.arange(shape[1]) % 4099 == 7)[None]
    assert_agree(workload.run([x]), [x @ matrix.T])


def test_a_large_constant_that_is_not_packed_is_shared_too(opencl, uploaded):
    addend, prepared = noise((64, 64)), []
    for operator, expected in (("ADD", 1 + addend), ("MUL", addend)):
        b = Builder()
        model = b.model(b.op(operator, b.input([64, 64]), b.constant(addend), NONE))
        prepared.append(opencl.prepare(model))
        assert_agree(prepared[-1].execute([np.ones_like(addend)]), [expected])
    assert uploaded == [addend.nbytes]


@pytest.fixture
def with_room(opencl_backend, monkeypatch):
    monkeypatch.setattr(opencl_backend.opencl, "type", DeviceType.GPU)
    return lambda size: limits.applied(
        replace(limits.active, memory_bytes=budget.bytes_in_use() + size)
    )


@pytest.mark.usefixtures("no_garbage")
def test_weights_are_refused_before_any_is_allocated(opencl_backend, with_room, uploaded):
    graph = layers(noise((1024, 512)), noise((1024, 512), seed=1))
    with with_room(3 * 2**20), pytest.raises(nndriver.DriverError, match="weights.*memory_bytes"):
        opencl_backend.compile(graph)
    assert uploaded == []


@pytest.mark.usefixtures("no_garbage")
def test_the_arena_and_pinned_memory_count(opencl_backend, with_room):
    x, y = Tensor(FLOAT32, (2**18,)), Tensor(FLOAT32, (2**18,))
    graph, start = Graph((x,), (Node("NEG", (x,), (y,)),), (y,)), budget.bytes_in_use()
    workload = opencl_backend.compile(graph)
    assert (budget.bytes_in_use() - start) // x.nbytes == 4  # Each has its staging.
    del workload
    with with_room(3 * x.nbytes), pytest.raises(nndriver.DriverError, match="memory_bytes"):
        opencl_backend.compile(graph)
    part = opencl_backend.pinned_bytes(5000)[:10]
    assert budget.bytes_in_use() - start == 5000
    del part
    assert budget.bytes_in_use() == start
