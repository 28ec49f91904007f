"""Inputs that a device reads straight from a client's pool."""

import os

import numpy as np
import pytest

from nndriver import budget
from nndriver.transport.memory import map_pool, sealed_descriptor
from nndriver_opencl.runtime.pinned_pools import USES_BEFORE_PINNING, PinnedPools
from tests.support.models import Builder, noise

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
