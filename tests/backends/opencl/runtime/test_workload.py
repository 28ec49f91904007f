"""A run hands out only what it wrote, and an interrupted run leaks nothing."""

import sys
from itertools import count

import numpy as np
import pyopencl as cl
import pytest

import nndriver
from nndriver_opencl.runtime.execution import ExecutionContext
from tests.backends.opencl.kernels.test_detection import selection
from tests.formats.tflite.cases import CASES
from tests.support.models import I32, Builder, negation, noise_for, refused
from tests.support.nets import built


@pytest.fixture
def dirty_memory(monkeypatch):
    """Every new buffer holds an earlier owner's bytes."""
    make = cl.Buffer

    def dirty(context, flags, size=0, hostbuf=None):
        content = np.full(size, 0xA5, np.uint8) if hostbuf is None else hostbuf
        return make(context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=content)

    monkeypatch.setattr(cl, "Buffer", dirty)


def test_new_memory_is_zeros(opencl, opencl_backend, workloads, dirty_memory):
    assert not opencl_backend.pinned_bytes(1001).any()
    assert not opencl_backend.device_tensor(np.dtype(np.uint8), (1001,)).read().any()
    opencl.prepare(negation([5]))
    context = ExecutionContext(opencl_backend.opencl, workloads[0].loaded)
    arena = np.empty(context.arena.size, np.uint8)
    cl.enqueue_copy(context.queue, arena, context.arena)
    assert not any(each.any() for each in (arena, *context.inputs.views, *context.outputs.views))


def context_of(workload):
    return workload.contexts.use(lambda slot, _: slot.resource, None)


def assert_ignores_earlier_runs(prepared, inputs, workloads):
    results = []
    for byte in (0x00, 0xFF):
        for workload in (getattr(each, "inner", each) for each in workloads):
            context, plan = context_of(workload), workload.loaded.plan
            cl.enqueue_fill_buffer(context.queue, context.arena, np.uint8(byte), 0, plan.arena_size)
            if plan.reports_faults:
                flags = plan.outputs[-1]
                cl.enqueue_fill_buffer(context.queue, context.arena, np.int32(0), flags.offset, 8)
            context.queue.finish()
        results.append([each.tobytes() for each in prepared.execute(inputs)])
    assert results[0] == results[1]


@pytest.mark.parametrize("name", CASES)
def test_no_output_shows_what_an_earlier_run_left(opencl, workloads, name):
    content, inputs = built(CASES[name])
    prepared = opencl.prepare(nndriver.Model.from_tflite(content))
    assert_ignores_earlier_runs(prepared, inputs, workloads)


def test_nor_do_the_rows_past_the_count_of_selected_boxes(opencl, workloads):
    prepared = opencl.prepare(selection(3, 1e9, 1))
    inputs = noise_for(prepared)
    assert not any(each.any() for each in prepared.execute(inputs))
    assert_ignores_earlier_runs(prepared, inputs, workloads)


def test_a_run_with_a_fault_leaves_its_target_alone(opencl, opencl_backend, workloads):
    b = Builder()
    opencl.prepare(b.model(b.op("GATHER", b.input([3]), 0, b.input([2], I32))))
    target = opencl_backend.device_tensor(np.dtype(np.float32), (2,))
    target.write(np.float32([8, 9]))
    with refused("out of range"):
        workloads[0].run_on_device([np.float32([1, 2, 3]), np.int32([1, 3])], [target])
    assert target.read().tolist() == [8, 9]


def interrupt_at(moment):
    """A profiler that raises where Python looks for signals: as calls begin and as they end."""
    events = count()

    def profiler(frame, event, _):
        is_ours = "nndriver_opencl" in frame.f_code.co_filename
        if is_ours and event in ("call", "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    return profiler


def test_ctrl_c_at_any_moment_leaks_no_lock(opencl, opencl_backend, workloads):
    opencl.prepare(negation())
    (workload,), x = workloads, np.float32([1, 2, 3, 4])
    for moment in count():
        context_of(workload)._exclusive = opencl_backend.opencl.whole_device
        sys.setprofile(interrupt_at(moment))
        try:
            workload.run([2 * x])
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert workload.contexts._permits.qsize() == 2
        assert not opencl_backend.opencl.whole_device.locked()
        assert workload.run([x])[0].tolist() == [-1, -2, -3, -4]
    assert moment > 10
