"""Every way for a tensor to reach the device and to leave it."""

import gc
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

from nndriver.backend.discovery import start_backends
from nndriver_opencl.kernels.frames import PIECE_BYTES, SIGNAL_BYTES
from nndriver_opencl.runtime import copying, enqueue
from nndriver_opencl.runtime.lending import lease
from nndriver_opencl.runtime.memory import zeroed_buffer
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


@pytest.mark.parametrize(("start", "size"), [(0, 2**19), (1, 2**22 + 63), (63, 13 * 2**20 + 2)])
def test_the_library_moves_just_its_bytes(opencl_backend, monkeypatch, start, size):
    monkeypatch.setattr(copying, "_MOST_THREADS", 12)
    queue, source = opencl_backend.opencl.queue, noise((size + 3,), np.uint8)[3:]
    staging, expected = np.zeros(size + 128, np.uint8), np.pad(source, (start, 128 - start))
    buffer, received = zeroed_buffer(queue, len(staging)), np.empty_like(staging)
    enqueue.staging_writer(queue, buffer)(start, staging[start : start + size], source)
    cl.enqueue_copy(queue, received, buffer)
    for each in (staging, received, copying.copy_of(expected)):
        np.testing.assert_array_equal(each, expected)


def test_threads_and_a_forked_child_copy_at_once(monkeypatch):
    monkeypatch.setattr(copying, "_MOST_THREADS", 12)

    def are_right(seed):
        sizes = np.random.default_rng(seed).integers(2**21, 2**23, 20)
        arrays = (np.arange(seed, size // 4, dtype=np.int32) for size in sizes)
        return all(np.array_equal(copying.copy_of(each), each) for each in arrays)

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(are_right, range(3)))
    if not (child := os.fork()):
        os._exit(not are_right(3))
    assert os.waitpid(child, 0)[1] == 0


def test_a_failed_transfer_of_the_library_is_an_error(opencl_backend):
    queue, source = opencl_backend.opencl.queue, np.ones(2**22, np.uint8)
    too_small, staging = zeroed_buffer(queue, 2**21), source.copy()
    with pytest.raises(cl.Error, match="INVALID_VALUE"):
        enqueue.staging_writer(queue, too_small)(0, staging, source)
    queue.finish()


def staging_launcher(queue, size, group_size=1):
    """For a kernel that does nothing, with its staging and the word of each piece's signal."""
    program = cl.Program(queue.context, "__kernel void idle() {}").build()
    pieces, staging = -(-size // PIECE_BYTES), np.zeros(size + 64, np.uint8)
    words = np.zeros((pieces, SIGNAL_BYTES // 4), np.uint32)
    signals, kernel = copying.Signals(words, pieces), cl.Kernel(program, "idle")
    sizes = (group_size,), (group_size,)
    launch = enqueue.staging_launcher(queue, kernel, sizes, staging[:size], signals)

    def copy(source, kernel=kernel):
        launch(source)
        signals.number += 1
        return signals.arrive()

    return copy, staging, words[:, 0]


def test_spinning_helpers_copy_each_piece_before_its_signal(opencl_backend, monkeypatch):
    monkeypatch.setattr(copying, "_SPINNING_HELPERS", 3)
    queue = opencl_backend.opencl.queue

    def check(size):
        copy, staging, words = staging_launcher(queue, size)
        for number in range(1, 200):
            assert copy(np.full(size, number, np.uint8))
            assert (staging[:size] == number).all()
            assert (words == number).all()
        assert not staging[size:].any()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(check, (5, 4 * PIECE_BYTES, 9 * PIECE_BYTES + 3)))
    queue.finish()


def test_a_failed_launch_of_the_library_is_an_error(opencl_backend):
    copy, _, _ = staging_launcher(opencl_backend.opencl.queue, 5, group_size=2**20)
    with pytest.raises(cl.Error, match="clEnqueueNDRangeKernel failed: INVALID_WORK"):
        copy(np.ones(5, np.uint8))


def test_a_wait_for_signals_ends_without_them():
    words = np.zeros((2, SIGNAL_BYTES // 4), np.uint32)
    signals = copying.Signals(words, 2)
    signals.number = words[0, 0] = 7
    assert not signals.arrive()
    words[1, 0] = 7
    assert signals.arrive()


def test_large_tensors_move_without_the_library(sum_and_difference, monkeypatch):
    monkeypatch.setattr(copying, "_library", None)
    x = noise((1237, 1031))
    np.testing.assert_array_equal(sum_and_difference(x.shape).run([x, x]), [x + x, x - x])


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


LENT = (300, 101)


def test_large_results_stay_the_callers_however_many_it_keeps(sum_and_difference):
    workload, x = sum_and_difference(LENT), noise(LENT)
    kept = [workload.run([x, x * n]) for n in range(6)]
    rows = [workload.run([x, x * n])[1][7] for n in range(6)]  # Only a view of each lives on.
    kept[0][0][...] = 5
    for n, ((total, difference), row) in enumerate(zip(kept, rows, strict=True)):
        np.testing.assert_array_equal(total, x + x * n if n else 5)
        np.testing.assert_array_equal([difference[7], row], [(x - x * n)[7]] * 2)


def test_a_loop_gets_its_large_results_without_a_copy(sum_and_difference):
    workload, x = sum_and_difference(LENT), noise(LENT)
    total, places = x, set()
    for n in range(6):
        total, _ = workload.run([total, x])
        np.testing.assert_allclose(total, x * (n + 2), rtol=1e-6)
        assert not total.flags.owndata
        places.add(total.ctypes.data)
    assert len(places) == 2


def test_a_result_outlives_its_model(opencl):
    b = Builder()
    prepared, x = opencl.prepare(b.model(b.op("NEG", b.input(LENT)))), noise(LENT)
    (result,) = prepared.execute([x])
    prepared.release()
    del prepared
    gc.collect()
    np.testing.assert_array_equal(result, -x)


def test_a_forked_child_has_its_own_copy_of_a_lease():
    shared = mmap.mmap(-1, 2 * mmap.PAGESIZE)  # As NVIDIA's pinned memory is.
    result = lease(memoryview(shared))
    result[:] = 1
    to_child, from_parent = os.pipe()
    if not (child := os.fork()):
        os.read(to_child, 1)
        is_unchanged = (result == 1).all()
        result[:] = 3
        os._exit(0 if is_unchanged else 1)
    result[:] = 2
    os.write(from_parent, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert (result == 2).all()
    for each in (to_child, from_parent):
        os.close(each)


def test_a_transfer_that_the_driver_refuses_is_an_error(opencl_backend):
    device, array = opencl_backend.opencl, np.zeros(16, np.uint8)
    write = enqueue.writer(device.queue, cl.Buffer(device.context, 0, 8))
    with pytest.raises(cl.Error, match="clEnqueueWriteBuffer failed: INVALID_VALUE"):
        write(0, array.size, array.ctypes.data)
