"""Tensors that a device reads or writes straight in a client's pool."""

import operator
import os

import numpy as np
import pytest

import nndriver
from nndriver import budget
from nndriver.transport.memory import map_pool, sealed_descriptor
from nndriver_opencl.runtime.execution import ExecutionContext
from nndriver_opencl.runtime.pinned_pools import USES_BEFORE_PINNING, PinnedPools
from tests.engine.test_step_batches import Crowd
from tests.support.decoders import sign
from tests.support.models import Builder, assert_agree, noise
from tests.support.nets import built

SHAPE = (1, 20_001)


@pytest.fixture
def pools(opencl_backend, monkeypatch):
    """Only NVIDIA's driver gains by it, but it is right on any."""
    device = opencl_backend.opencl
    monkeypatch.setattr(device, "pinned_pools", PinnedPools(device.context))
    return device.pinned_pools


@pytest.fixture
def negation(opencl, workloads, pools):
    def compile_for(rows):
        b = Builder()
        opencl.prepare(b.model(b.op("NEG", b.input((rows, SHAPE[1])))))
        return workloads[-1]

    return compile_for


def in_a_pool(*offsets):
    descriptor = sealed_descriptor(2**20)
    pool = map_pool(descriptor)
    os.close(descriptor)
    return [np.ndarray(SHAPE, np.float32, pool.array.data, offset) for offset in offsets]


def pin(pools, *arrays):
    for each in arrays * USES_BEFORE_PINNING:
        pools.address_of(each)
    pools.pinner.submit(int).result()
    assert all(pools.address_of(each) for each in arrays)


def test_each_run_sees_what_the_client_wrote_last(negation, pools):
    workload, arrays = negation(1), in_a_pool(4100, 4164)  # They overlap.
    pin(pools, *arrays)
    for seed, array in enumerate(arrays * 2):
        array[...] = noise(SHAPE, seed=seed)
        np.testing.assert_array_equal(workload.run([array])[0], -noise(SHAPE, seed=seed))


def test_rows_may_be_pinned_or_not(negation, pools):
    pinned, new = in_a_pool(0, 2**19)
    pin(pools, pinned)
    rows = pinned, noise(SHAPE), new, pinned, noise((1, 2 * SHAPE[1]))[:, ::2]
    pinned[...], new[...] = noise(SHAPE, seed=1), noise(SHAPE, seed=2)
    np.testing.assert_array_equal(negation(5).run([rows])[0], -np.concatenate(rows))


def test_a_pool_that_ends_is_unpinned(negation, pools, no_garbage):
    workload = negation(1)
    workload.run([noise(SHAPE)])
    before = budget.bytes_in_use()
    for seed in range(8):  # Later mappings get the addresses of earlier ones.
        (array,) = in_a_pool(0)
        array[...] = seed
        pin(pools, array)
        assert budget.bytes_in_use() == before + array.nbytes
        assert (workload.run([array])[0] == -seed).all()
        del array
        assert budget.bytes_in_use() == before


def test_an_array_does_not_inherit_the_address_of_one_that_was_freed(pools):
    first, second = in_a_pool(0, 2**19)
    pin(pools, first, second)
    addresses = [pools.address_of(each) for each in (first, second)]
    assert [pools.address_of(each[:]) for each in (first, second) * 4] == addresses * 4
    assert addresses[0] != addresses[1]


def wide_sums(n):
    """Gives the total's negation, which is large, and its first element, which is not."""
    total = n.binary("ADD", n.input(SHAPE), n.input(SHAPE))
    outputs = [n.op("SLICE", total, [0, 0], [1, 1]), total, n.op("NEG", total)]
    n.end_subgraph(outputs)
    sign(n, {"run": (0, ["x", "total"], ["first", "total", "negated"])})
    return outputs


def test_a_batch_of_steps_writes_large_rows_to_their_pinned_places(
    opencl_backend, reference, pools, monkeypatch
):
    model = nndriver.Model.from_tflite(built(wide_sums)[0])
    crowd = Crowd({"opencl": opencl_backend}, reference, model, feedback=True)
    crowd.together(streams := crowd.join(4))
    places = {each: [np.zeros((1, 1), np.float32), *in_a_pool(64)] for each in streams}

    def are_written(some):
        """For each stream, whether each output was written to its place."""
        requests = {each: each.request(crowd.inputs()) for each in some}
        for stream, request in requests.items():
            request.output_places = places[stream]
        crowd.device.scheduler.run_together([*requests.values()])
        for stream, request in requests.items():
            assert_agree(request.result(), crowd.twins[stream].execute(request.inputs))
        return [[*map(operator.is_, requests[x].outputs, places[x])] for x in some]

    pin(pools, *(places[each][1] for each in streams[1:]))
    assert are_written(streams) == [[False, False]] * 4
    assert are_written(streams[1:]) == [[False, True]] * 3
    assert not places[streams[0]][1].any()
    pin(pools, places[streams[0]][1])
    assert are_written(streams) == [[False, True]] * 4
    assert crowd.together(streams) == [4]

    def after_a_stall(context, *arguments, stepwise=False):
        """The first try leaves the places alone."""
        fault, _ = replay(context, *arguments[:4], stepwise)
        assert not any(places[each][1].any() for each in streams)
        return fault, not stepwise

    for each in streams:
        places[each][1].fill(0)
    replay = ExecutionContext._replay
    monkeypatch.setattr(ExecutionContext, "_replay", after_a_stall)
    assert are_written(streams) == [[False, True]] * 4
