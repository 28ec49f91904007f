"""Replays a schedule: one copy in, the kernels with their arguments already set, one copy out."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pyopencl as cl

from nndriver.errors import DriverError
from nndriver.model.types import Array
from nndriver.runtime.backend import KernelTime, Workload
from nndriver.runtime.pool import Pool
from nndriver_opencl.device import OpenCLDevice, as_driver_error
from nndriver_opencl.memory import ALIGNMENT
from nndriver_opencl.schedule import Schedule, Span

# A second lane lets one request's copies overlap another's kernels.
_MAX_LANES = 2

Launch = tuple[cl.Kernel, tuple[int], tuple[int]]
"""A kernel with its arguments set, its global size and its group size."""


class _Staging:
    """Pinned host memory that mirrors a span of the arena."""

    def __init__(self, queue: cl.CommandQueue, span: Span, plan: Schedule) -> None:
        size = max(span.size, 1)
        buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, size)
        flags = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
        self.bytes, _ = cl.enqueue_map_buffer(queue, buffer, flags, 0, (size,), np.dtype(np.uint8))
        self.start = span.start
        self.views: list[Array] = [
            np.ndarray(each.shape, each.dtype, self.bytes, plan.offsets[each] - span.start)
            for each in span.tensors
        ]


class _Lane:
    """All that one run in flight needs for itself."""

    def __init__(
        self, context: cl.Context, plan: Schedule, programs: list[cl.Program], constants: cl.Buffer
    ) -> None:
        self.queue = cl.CommandQueue(context)
        self._arena = cl.Buffer(context, cl.mem_flags.READ_WRITE, plan.arena_size)
        self._inputs = _Staging(self.queue, plan.inputs, plan)
        self._outputs = _Staging(self.queue, plan.outputs, plan)
        self.clear_outputs()
        self._launches = bind_kernels(plan, programs, self._arena, constants)

    def clear_outputs(self) -> None:
        self._outputs.bytes.fill(0)
        cl.enqueue_copy(
            self.queue, self._arena, self._outputs.bytes, dst_offset=self._outputs.start
        )

    def run(
        self, inputs: Sequence[Array], queue: cl.CommandQueue
    ) -> tuple[list[Array], list[cl.Event]]:
        for view, array in zip(self._inputs.views, inputs, strict=True):
            np.copyto(view, array)
        source, target, enqueue = self._inputs, self._outputs, cl.enqueue_nd_range_kernel
        # Held to the end, because pyopencl waits for a transfer whose event is dropped.
        _upload = inputs and cl.enqueue_copy(
            queue, self._arena, source.bytes, dst_offset=source.start, is_blocking=False
        )
        events = [enqueue(queue, kernel, total, local) for kernel, total, local in self._launches]
        cl.enqueue_copy(queue, target.bytes, self._arena, src_offset=target.start)
        return [view.copy() for view in target.views], events


class OpenCLWorkload(Workload):
    def __init__(self, device: OpenCLDevice, plan: Schedule) -> None:
        self._context = device.context
        self._plan = plan
        built = device.programs(kernel.source for kernel in plan.kernels)
        self._programs = [built[kernel.source] for kernel in plan.kernels]
        self._constants = upload_constants(device.context, plan)
        self._faults = {code: error for each in plan.kernels for code, error in each.faults.items()}
        self._lanes: Pool[_Lane] = Pool(_MAX_LANES)
        # Drivers allocate and finish compiling at the first launch: a failure belongs here.
        self._replay(
            [np.zeros((), tensor.dtype) for tensor in plan.inputs.tensors], None, check=False
        )

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._replay(inputs, None)[0]

    def profile(self, inputs: Sequence[Array]) -> tuple[list[Array], list[KernelTime]]:
        properties = cl.command_queue_properties.PROFILING_ENABLE
        outputs, events = self._replay(inputs, cl.CommandQueue(self._context, None, properties))
        return outputs, [
            KernelTime(kernel.name, kernel.operations, event.profile.end - event.profile.start)
            for kernel, event in zip(self._plan.kernels, events, strict=True)
        ]

    def _replay(
        self, inputs: Sequence[Array], queue: cl.CommandQueue | None, check: bool = True
    ) -> tuple[list[Array], list[cl.Event]]:
        lane, sound = self._lanes.take(), False
        try:
            lane = lane or _Lane(self._context, self._plan, self._programs, self._constants)
            outputs, events = lane.run(inputs, queue or lane.queue)
            fault = self._faults.get(outputs.pop().item()) if self._faults else None
            if fault:
                lane.clear_outputs()
            sound = True
        except cl.Error as error:
            raise as_driver_error(error) from error
        finally:
            self._lanes.give_back(lane if sound else None)  # A failure may leave work in its queue.
        if fault and check:
            raise DriverError(fault.status, fault.message)
        return outputs, events


def bind_kernels(
    plan: Schedule, programs: list[cl.Program], arena: cl.Buffer, constants: cl.Buffer
) -> list[Launch]:
    launches = []
    for kernel, program in zip(plan.kernels, programs, strict=True):
        bound = cl.Kernel(program, kernel.name)
        bound.set_arg(0, arena)
        bound.set_arg(1, constants)
        for position, tensor in enumerate(kernel.arguments, start=2):
            bound.set_arg(position, np.uint32(plan.offsets[tensor] // ALIGNMENT))
        launches.append((bound, (kernel.groups * kernel.group_size,), (kernel.group_size,)))
    return launches


def upload_constants(context: cl.Context, plan: Schedule) -> cl.Buffer:
    image = np.zeros(max(plan.constants_size, 1), np.uint8)
    for tensor, offset in plan.offsets.items():
        if tensor.data is not None:
            np.ndarray(tensor.shape, tensor.dtype, image, offset)[...] = tensor.data
    return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=image)
