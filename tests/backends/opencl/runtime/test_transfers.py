"""Every way for a tensor to reach the device and to leave it."""

import numpy as np
import pytest

from nndriver.backend.discovery import start_backends
from tests.support.models import NONE, Builder, noise


@pytest.fixture
def sum_and_difference(opencl, workloads):
    def compile_for(shape):
        b = Builder()
        x, y = b.input(shape), b.input(shape)
        opencl.prepare(b.model(b.op("ADD", x, y, NONE), b.op("SUB", x, y, NONE)))
        return workloads[-1]

    return compile_for


@pytest.mark.parametrize("shape", [(3, 5), (1237, 1031)], ids=["small", "shared among threads"])
def test_ordinary_strided_and_pinned_arrays(opencl_backend, sum_and_difference, shape):
    workload, x, y = sum_and_difference(shape), noise(shape), noise(shape, seed=1)
    pinned = opencl_backend.pinned_bytes(x.nbytes).view(np.float32).reshape(shape)
    pinned[...] = x
    for given in (x, np.asfortranarray(x), pinned):
        for sign, inputs in ((1, [given, y]), (-1, [y, given])):
            np.testing.assert_array_equal(workload.run(inputs), [x + y, sign * (x - y)])


@pytest.mark.parametrize("foreign", [False, True], ids=["its own", "another context's"])
def test_device_tensors(opencl_backend, sum_and_difference, foreign):
    owner = start_backends("opencl")["opencl"] if foreign else opencl_backend
    workload, x, y = sum_and_difference((3, 5)), noise((3, 5)), noise((3, 5), seed=1)
    total = owner.device_tensor(x.dtype, x.shape)
    assert not total.read().any()
    total.write(x)
    for _ in range(2):
        kept, difference = workload.run_on_device([total, y], [total, None])
    assert kept is total
    np.testing.assert_array_equal([total.read(), difference], [x + y + y, x + y - y])
