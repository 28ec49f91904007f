"""Replays a plan: the inputs in, the launches with their arguments already set, one copy out."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pyopencl as cl

from nndriver.backend.contract import DeviceTensor, DeviceType, KernelTime, Workload
from nndriver.backend.pool import Pool
from nndriver.budget import Charge
from nndriver.errors import invalid
from nndriver.model.types import Array
from nndriver_opencl.kernels.frames import COUNTER_BYTES
from nndriver_opencl.planning.plan import Plan, Slot
from nndriver_opencl.runtime.device import OpenCLDevice, as_driver_error
from nndriver_opencl.runtime.replay import Interval, bind
from nndriver_opencl.runtime.tensors import OpenCLTensor
from nndriver_opencl.runtime.transfers import Staging

# A second lane lets one request's copies overlap another's kernels.
_MAX_LANES = 2

_log = logging.getLogger(__name__)


def _bytes_of(slots: Iterable[Slot]) -> int:
    return sum(math.prod(slot.shape) * np.dtype(slot.dtype).itemsize for slot in slots)


class _Lane:
    """All that one run in flight needs for itself."""

    def __init__(
        self,
        device: OpenCLDevice,
        plan: Plan,
        programs: dict[str, cl.Program],
        constants: cl.Buffer,
    ) -> None:
        context, on_host = device.context, device.type is DeviceType.CPU
        size = _bytes_of(plan.inputs + plan.outputs) + plan.arena_size * on_host
        self._charge = Charge(size, "the tensors of a run")
        self.queue = cl.CommandQueue(context)
        self._plan = plan
        self._arena = cl.Buffer(context, cl.mem_flags.READ_WRITE, plan.arena_size)
        self.inputs = Staging(self.queue, self._arena, plan.inputs)
        self.outputs = Staging(self.queue, self._arena, plan.outputs)
        self.launches = list(bind(plan.launches, programs, self._arena, constants))
        if plan.reports_faults:
            self._clear_faults()

    def take_faults(self) -> tuple[int, int]:
        """What the last run left in FAULT."""
        if not self._plan.reports_faults:
            return 0, 0
        code, stalled = self.outputs.views[-1].tolist()
        if code or stalled:
            self._clear_faults()
        return code, stalled

    def _clear_faults(self) -> None:
        dtype, shape, offset = self._plan.outputs[-1]
        cl.enqueue_copy(self.queue, self._arena, np.zeros(shape, dtype), dst_offset=offset)


class OpenCLWorkload(Workload):
    def __init__(self, device: OpenCLDevice, plan: Plan) -> None:
        self._device = device
        self._charge = Charge(
            plan.constants.nbytes * (device.type is DeviceType.CPU), "the weights"
        )
        self._programs = device.compiler.programs(launch.source for launch in plan.launches)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        self._constants = cl.Buffer(device.context, flags, hostbuf=plan.constants)
        self._plan = replace(plan, constants=plan.constants[:0].copy())
        steps = sum(len(launch.awaited) for launch in plan.launches)
        self.device_bytes = plan.constants.nbytes + plan.arena_size + steps * COUNTER_BYTES
        """With one run in flight."""
        self._turn = device.whole_device if steps else nullcontext()
        self.stepwise = False
        """A persistent kernel has stalled, and from then on each of its steps is a launch."""
        self._lanes: Pool[_Lane] = Pool(_MAX_LANES)
        # Drivers allocate and finish compiling at the first launch: a failure belongs here.
        self.attempt(
            [np.broadcast_to(np.zeros((), slot.dtype), slot.shape) for slot in plan.inputs]
        )

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._checked(*self.attempt(inputs))

    def run_on_device(
        self, inputs: Sequence[Array | DeviceTensor], targets: Sequence[DeviceTensor | None]
    ) -> list[Array | DeviceTensor]:
        own = [self._own(each) for each in targets]
        sources = [self._own(x) or x.read() if isinstance(x, DeviceTensor) else x for x in inputs]
        arrays = iter(self._checked(*self.attempt(sources, targets=own)))
        results = [delivered or next(arrays) for delivered in own]
        for target, result in zip(targets, results, strict=True):
            if target is not None and isinstance(result, np.ndarray):
                target.write(result)
        return [target or result for target, result in zip(targets, results, strict=True)]

    def profile(self, inputs: Sequence[Array]) -> tuple[list[Array], list[KernelTime]]:
        kernels: list[KernelTime] = []
        return self._checked(*self.attempt(inputs, kernels)), kernels

    def attempt(
        self,
        inputs: Sequence[Array | OpenCLTensor],
        times: list[KernelTime] | None = None,
        targets: Sequence[OpenCLTensor | None] = (),
    ) -> tuple[list[Array], int]:
        """The outputs that have no target, and the code of a fault or 0. It fills `times`."""
        lane, sound = self._lanes.take(), False
        try:
            lane = lane or _Lane(self._device, self._plan, self._programs, self._constants)
            fault, stalled = self._replay(lane, inputs, times, targets)
            if stalled:
                self.stepwise = True
                _log.warning("a persistent kernel stalled: this model now uses plain launches")
                fault, _ = self._replay(lane, inputs, times, targets)
            wanted: Iterable[int] = range(len(self._plan.outputs) - self._plan.reports_faults)
            if targets:  # Only now, since a target may also be an input of a run that is redone.
                lane.outputs.deliver(targets)
                wanted = (number for number in wanted if targets[number] is None)
            outputs = [*map(lane.outputs.copy_of, wanted)]
            sound = True
        except cl.Error as error:
            raise as_driver_error(error) from error
        finally:
            self._lanes.give_back(lane if sound else None)  # A failure may leave work in its queue.
        return outputs, fault

    def _own(self, tensor: DeviceTensor | None) -> OpenCLTensor | None:
        if isinstance(tensor, OpenCLTensor) and tensor.buffer.context == self._device.context:
            return tensor
        return None

    def _checked(self, outputs: list[Array], fault: int) -> list[Array]:
        if fault:
            raise invalid(self._plan.faults[str(fault)])
        return outputs

    def _replay(
        self,
        lane: _Lane,
        inputs: Sequence[Array | OpenCLTensor],
        times: list[KernelTime] | None,
        targets: Sequence[OpenCLTensor | None],
    ) -> tuple[int, int]:
        _uploads = lane.inputs.send(inputs)
        with self._turn:
            if times is None:
                for launch in lane.launches:
                    launch.enqueue(lane.queue, self.stepwise)
            else:
                lane.queue.finish()
                times[:] = self._measure(lane)
            lane.outputs.receive(targets)
        return lane.take_faults()

    def _measure(self, lane: _Lane) -> list[KernelTime]:
        """One launch at a time, and with the pauses between them left out."""
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self._device.context, None, profiling)
        stepwise = self.stepwise or not self._device.hardware.has_ptx  # Others have no clock.
        intervals: list[Interval] = []
        for launch in lane.launches:
            measured = launch.measure(queue, stepwise)
            shift = max((end for _, end in intervals), default=0) - measured[0][0]
            intervals += [(start + shift, end + shift) for start, end in measured]
        return [
            replace(kernel, start_ns=start, duration_ns=end - start)
            for kernel, (start, end) in zip(self._plan.kernels, intervals, strict=True)
        ]
