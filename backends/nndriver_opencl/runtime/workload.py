"""A plan on a device, ready to run for many threads."""

import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyopencl as cl

from nndriver.backend.contract import DeviceTensor, KernelTime, Workload
from nndriver.budget import Charge
from nndriver.errors import OverLimit, invalid
from nndriver.graph.ir import Tensor
from nndriver.model.types import Array
from nndriver_opencl.planning.plan import Plan
from nndriver_opencl.runtime import forking
from nndriver_opencl.runtime.device import OpenCLDevice, as_driver_error
from nndriver_opencl.runtime.execution import ExecutionContext, LoadedPlan
from nndriver_opencl.runtime.memory import upload
from nndriver_opencl.runtime.replay import with_places
from nndriver_opencl.runtime.tensors import OpenCLTensor

_log = logging.getLogger(__name__)


class _ContextSlot:
    """An execution context, made on demand. Ctrl-C cannot leak a lock that `with` holds."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.context: ExecutionContext | None = None


class OpenCLWorkload(Workload):
    def __init__(self, device: OpenCLDevice, plan: Plan, stored: Sequence[Tensor]) -> None:
        """`stored` is the graph's `stored_constants`, from which the plan's weights are packed."""
        forking.keep_in_children(self)
        self._device = device
        self._charge = Charge(plan.constants.nbytes, "the biases and tables")
        data = [each.data for each in stored if each.data is not None]
        weights = device.weights.load([(data[number], packing) for number, packing in plan.weights])
        programs = device.compiler.programs(launch.source for launch in plan.launches)
        constants = cl.Buffer(device.context, cl.mem_flags.READ_ONLY, plan.constants.nbytes)
        upload(device.queue, constants, 0, with_places(plan.constants, plan.launches, weights))
        self._plan = replace(plan, constants=plan.constants[:0].copy())
        self._loaded = LoadedPlan(self._plan, programs, constants, weights)
        self.stepwise = False
        """A persistent kernel has stalled, and from then on each of its steps is a launch."""
        # A second context lets one request's copies overlap another's kernels.
        self._first, self._second = _ContextSlot(), _ContextSlot()
        self._first.context = ExecutionContext(device, self._loaded)
        weight_bytes = sum(each.packing.nbytes for each in plan.weights)
        self.device_bytes = weight_bytes + constants.size + self._first.context.device_bytes
        """With one run in flight. Other workloads may share the weights."""
        # Drivers finish compiling at the first launch: a failure belongs here.
        self.attempt(
            [np.broadcast_to(np.zeros((), slot.dtype), slot.shape) for slot in plan.inputs]
        )

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._checked(*self.attempt(inputs))

    def run_on_device(
        self, inputs: Sequence[Array | DeviceTensor], targets: Sequence[DeviceTensor | None]
    ) -> list[Array | DeviceTensor]:
        forking.refuse_if_inherited()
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
        forking.refuse_if_inherited()
        try:
            if self._first.lock.locked():
                try:
                    return self._attempt_in(self._second, inputs, times, targets)
                except OverLimit:  # With no room for a second context, runs take turns.
                    pass
            return self._attempt_in(self._first, inputs, times, targets)
        except cl.Error as error:
            raise as_driver_error(error) from error

    def _attempt_in(
        self,
        slot: _ContextSlot,
        inputs: Sequence[Array | OpenCLTensor],
        times: list[KernelTime] | None,
        targets: Sequence[OpenCLTensor | None],
    ) -> tuple[list[Array], int]:
        with slot.lock:
            try:
                context = slot.context or ExecutionContext(self._device, self._loaded)
                slot.context = context
                fault, stalled = context.run(inputs, targets, times, self.stepwise)
                if stalled:
                    self.stepwise = True
                    _log.warning("a persistent kernel stalled: this model now uses plain launches")
                    fault, _ = context.run(inputs, targets, times, stepwise=True)
                wanted: Iterable[int] = range(len(self._plan.outputs) - self._plan.reports_faults)
                if targets:
                    # Only now: a target may be an input of a run that is redone, and a run that
                    # has a fault must leave its targets as they were.
                    context.outputs.deliver(() if fault else targets)
                    wanted = (number for number in wanted if targets[number] is None)
                return [*map(context.outputs.copy_of, wanted)], fault
            except BaseException:
                slot.context = None  # Its queue may hold work, and its counters may be wrong.
                raise

    def _own(self, tensor: DeviceTensor | None) -> OpenCLTensor | None:
        if isinstance(tensor, OpenCLTensor) and tensor.buffer.context == self._device.context:
            return tensor
        return None

    def _checked(self, outputs: list[Array], fault: int) -> list[Array]:
        if fault:
            raise invalid(self._plan.faults[str(fault)])
        return outputs
