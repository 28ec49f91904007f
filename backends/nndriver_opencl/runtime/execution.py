"""What one run in flight needs to itself, and the run."""

import logging
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyopencl as cl

from nndriver.backend.contract import KernelTime
from nndriver.budget import Charge
from nndriver.model.types import Array
from nndriver_opencl.kernels.frames import LATE_INPUTS, counter_bytes
from nndriver_opencl.planning.plan import Plan
from nndriver_opencl.runtime.device import OpenCLDevice
from nndriver_opencl.runtime.downloads import Downloader, Places
from nndriver_opencl.runtime.kernel_transfers import Fetcher, kernel_transfers
from nndriver_opencl.runtime.memory import zeroed_buffer
from nndriver_opencl.runtime.replay import Interval, Weights, bind
from nndriver_opencl.runtime.tensors import OpenCLTensor
from nndriver_opencl.runtime.uploads import Input, Uploader
from nndriver_opencl.runtime.variables import StreamVariables, VariableBuffers, copied_at_commit
from nndriver_opencl.runtime.zero_copy import runs_in_host_memory

_log = logging.getLogger(__name__)


@dataclass
class LoadedPlan:
    """A plan, with what all its runs share on the device."""

    plan: Plan
    programs: Mapping[str, cl.Program]
    constants: cl.Buffer
    weights: Weights
    stepwise: bool = False
    """A persistent kernel has stalled, and from then on each of its steps is a launch."""


class ExecutionContext:
    """A queue, an arena, staging for inputs and outputs, and kernels that are bound to them."""

    def __init__(self, device: OpenCLDevice, loaded: LoadedPlan) -> None:
        plan = loaded.plan
        self._device, self._loaded, self._plan = device, loaded, plan
        steps = [len(launch.awaited) for launch in plan.launches if launch.awaited]
        self.device_bytes = plan.arena_size + sum(map(counter_bytes, steps))
        self._charge = Charge(self.device_bytes, "the tensors of a run")
        self._exclusive = device.whole_device if steps else threading.Lock()
        self.queue = cl.CommandQueue(device.context)
        zero_copy, on_host = device.zero_copy, None
        if zero_copy and runs_in_host_memory(plan):
            on_host = zero_copy.allocate(self.queue, plan.arena_size)
        self.arena, memory = on_host or (zeroed_buffer(self.queue, plan.arena_size), None)
        buffers = self.arena, loaded.constants, loaded.weights
        self._launches = [*bind(plan.launches, loaded.programs, self.queue, *buffers)]
        fetch, store = kernel_transfers(plan, self._launches, self.queue, zero_copy)
        self.inputs = Uploader(self.queue, self.arena, memory, plan.inputs, device, fetch)
        self.outputs = Downloader(self.queue, self.arena, memory, plan.outputs, device, store)
        self.variables = VariableBuffers(self.queue, self.arena, plan.variables)
        self._last_stream: object = None

    def run(
        self,
        inputs: Sequence[Array | OpenCLTensor],
        targets: Sequence[OpenCLTensor | None],
        times: list[KernelTime] | None,
    ) -> tuple[list[Array], int]:
        """The outputs that have no target, and the code of a fault or 0. It fills `times`."""
        slots = self._plan.variables
        if not slots:
            return self._run_bound(inputs, targets, times)
        bindings = self.variables.bind(inputs, targets)
        self._bind_variables([tensor.buffer for pair in bindings for tensor in pair], None)
        read = {slot.input for slot in slots}
        written = {s.output: new for s, (_, new) in zip(slots, bindings, strict=True)}
        written.pop(None, None)
        other_targets = [each for n, each in enumerate(targets) if n not in written]
        arrays, fault = self._run_bound(
            [each for n, each in enumerate(inputs) if n not in read],
            other_targets if any(other_targets) else (),
            times,
        )
        if not fault:
            self.variables.commit(copied_at_commit(slots, [new for _, new in bindings]))
        others = iter(arrays)
        count = len(targets) or len(arrays) + len(written)
        wanted = (n for n in range(count) if not targets or targets[n] is None)
        return [written[n].read() if n in written else next(others) for n in wanted], fault

    def step(
        self, inputs: Sequence[Array], variables: StreamVariables, places: Places | None
    ) -> tuple[list[Array], int]:
        """As `run`, given only the inputs that are not variables."""
        if self._last_stream is not variables.identity:
            self._bind_variables(variables.buffers, variables.identity)
        arrays, fault = self._run_bound(inputs, (), None, places)
        if not fault:
            self.variables.commit(variables.copied)
        return arrays, fault

    def _bind_variables(self, buffers: Sequence[cl.Buffer], stream: object) -> None:
        for launch in self._launches:
            launch.bind_variables(buffers)
        self._last_stream = stream

    def _run_bound(
        self,
        inputs: Sequence[Array | OpenCLTensor],
        targets: Sequence[OpenCLTensor | None],
        times: list[KernelTime] | None,
        places: Places | None = None,
    ) -> tuple[list[Array], int]:
        """As `run`, for the inputs and outputs that are not variables."""
        fault, stalled = self._replay(inputs, targets, times, places, self._loaded.stepwise)
        if stalled:
            if not stalled & LATE_INPUTS:
                self._loaded.stepwise = True
                _log.warning("a persistent kernel stalled: this model now uses plain launches")
            fault, _ = self._replay(inputs, targets, times, places, stepwise=True)
        if places and not fault:  # A failed run's rows may hold anything, even others' data.
            self.outputs.deliver_rows()
        wanted: Iterable[int] = range(len(self._plan.outputs) - self._plan.reports_faults)
        if targets:
            # Only now: a target may be an input of a run that is redone, and a run that has a
            # fault must leave its targets as they were.
            self.outputs.deliver(() if fault else targets)
            wanted = (number for number in wanted if targets[number] is None)
        return self.outputs.results(wanted), fault

    def _replay(
        self,
        inputs: Sequence[Input],
        targets: Sequence[OpenCLTensor | None],
        times: list[KernelTime] | None,
        places: Places | None,
        stepwise: bool,
    ) -> tuple[int, int]:
        """The code of a fault or 0, and `stalled`, which is 0 unless a kernel gave up waiting."""
        is_usual = times is None and not stepwise
        # While another run has the device, a command moves the inputs during its kernels.
        fetcher = self.inputs.fetcher if is_usual and not self._exclusive.locked() else None
        try:
            if not (fetcher and fetcher.prepare(inputs)):
                fetcher = None
                self.inputs.send(inputs)
            with self._exclusive:
                try:
                    if times is None:
                        self._enqueue(fetcher, stepwise, is_usual and not (targets or places))
                    else:
                        times[:] = self._measure(stepwise)
                    self.outputs.receive(targets, places)
                except BaseException:  # Its kernels must be over before another run has the device.
                    self._drain()
                    raise
        except BaseException:  # No transfer may outlast its input.
            self._drain()
            raise
        return self._take_faults() if self._plan.reports_faults else (0, 0)

    def _enqueue(self, fetcher: Fetcher | None, stepwise: bool, may_store: bool) -> None:
        for launch in self._launches:
            if launch is self._launches[-1]:
                self.outputs.prepare(may_store)
            if fetcher:
                fetcher.launch()
                fetcher = None
            else:
                launch.enqueue(stepwise)

    def _drain(self) -> None:
        with suppress(cl.Error):
            self.queue.finish()

    def _take_faults(self) -> tuple[int, int]:
        code, stalled = self.outputs.views[-1].tolist()
        if code or stalled:
            dtype, shape, offset = self._plan.outputs[-1]
            cl.enqueue_copy(self.queue, self.arena, np.zeros(shape, dtype), dst_offset=offset)
        return code, stalled

    def _measure(self, stepwise: bool) -> list[KernelTime]:
        """One launch at a time, and with the pauses between them left out."""
        self.outputs.prepare(may_be_stored=False)
        self.queue.finish()
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self._device.context, None, profiling)
        stepwise = stepwise or not self._device.hardware.has_ptx  # Others have no clock.
        intervals: list[Interval] = []
        for launch in self._launches:
            measured = launch.measure(queue, stepwise)
            shift = max((end for _, end in intervals), default=0) - measured[0][0]
            intervals += [(start + shift, end + shift) for start, end in measured]
        return [
            replace(kernel, start_ns=start, duration_ns=end - start)
            for kernel, (start, end) in zip(self._plan.kernels, intervals, strict=True)
        ]
