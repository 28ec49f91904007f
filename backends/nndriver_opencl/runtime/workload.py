"""A plan on a device, ready to run for many threads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyopencl as cl

from nndriver.backend.context import RunLimits
from nndriver.backend.contract import BoundRun, DeviceTensor, KernelTime, Workload
from nndriver.backend.pool import Pool, Slot
from nndriver.budget import Charge
from nndriver.errors import DriverError, ErrorStatus, invalid
from nndriver.graph.ir import Tensor
from nndriver.model.types import Array
from nndriver_opencl.planning.plan import Plan
from nndriver_opencl.runtime import forking
from nndriver_opencl.runtime.device import OpenCLDevice, as_driver_error
from nndriver_opencl.runtime.execution import ExecutionContext, LoadedPlan
from nndriver_opencl.runtime.memory import upload
from nndriver_opencl.runtime.probes import largest_group
from nndriver_opencl.runtime.replay import with_places
from nndriver_opencl.runtime.tensors import OpenCLTensor
from nndriver_opencl.runtime.variables import StreamVariables

# A second context lets one request's copies overlap another's kernels.
_MOST_CONTEXTS = 2

_Result = tuple[list[Array], int]
_Job = Callable[[ExecutionContext], _Result]


class GroupTooLarge(DriverError):
    """A built kernel takes so many registers that the device cannot run its group."""

    def __init__(self, name: str, allowed: int) -> None:
        message = f"the kernel {name} allows groups of only {allowed} threads"
        super().__init__(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)
        self.allowed = allowed


def _check_groups(device: OpenCLDevice, plan: Plan, programs: Mapping[str, cl.Program]) -> None:
    if device.hardware.has_ptx:  # NVIDIA's compiler fits the registers to the required group.
        return
    for launch in {each.source: each for each in plan.launches}.values():
        kernel = cl.Kernel(programs[launch.source], launch.name)
        if (allowed := largest_group(kernel, device.queue.device)) < launch.group_size:
            raise GroupTooLarge(launch.name, allowed)


class OpenCLWorkload(Workload):
    """Loads a plan's weights and programs, and runs it in a pool of execution contexts."""

    updates_in_place = True
    takes_rows = True
    writes_rows = True

    def __init__(self, device: OpenCLDevice, plan: Plan, stored: Sequence[Tensor]) -> None:
        """`stored` is the graph's `stored_constants`, from which the plan's weights are packed."""
        forking.keep_in_children(self)
        self._device = device
        self._charge = Charge(plan.constants.nbytes, "the biases and tables")
        device.check_buffer(plan.arena_size, "the tensors of a run")
        device.check_buffer(max((x.packing.nbytes for x in plan.weights), default=0), "a weight")
        programs = device.compiler.programs(launch.source for launch in plan.launches)
        _check_groups(device, plan, programs)
        data = [each.data for each in stored if each.data is not None]
        weights = device.weights.load([(data[number], packing) for number, packing in plan.weights])
        constants = cl.Buffer(device.context, cl.mem_flags.READ_ONLY, plan.constants.nbytes)
        upload(device.queue, constants, 0, with_places(plan.constants, plan.launches, weights))
        self._plan = replace(plan, constants=plan.constants[:0].copy())
        self.loaded = LoadedPlan(self._plan, programs, constants, weights)
        self.contexts = Pool[ExecutionContext](_MOST_CONTEXTS)
        sizes = zip(weights, (each.packing.nbytes for each in plan.weights), strict=True)
        weight_bytes = sum(dict(sizes).values())  # A tied embedding is one weight in the store.
        self.device_bytes = weight_bytes + constants.size + self.contexts.use(self._warm_up, plan)
        """With one run in flight. Other workloads may share the weights."""

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.run_within(inputs, None)

    def run_within(self, inputs: Sequence[Array], limits: RunLimits | None) -> list[Array]:
        outputs, fault = self.attempt(inputs)
        return self._checked(outputs, fault) if fault else outputs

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

    def bind(
        self, inputs: Sequence[DeviceTensor | None], targets: Sequence[DeviceTensor | None]
    ) -> BoundRun:
        slots = self._plan.variables
        olds = {at: self._own(each) for at, each in enumerate(inputs) if each is not None}
        news = {at: self._own(each) for at, each in enumerate(targets) if each is not None}
        tensors = []
        for slot in slots:
            sides = ((olds, slot.input), (news, slot.output))
            given = {side.pop(at, None) for side, at in sides if at is not None}
            if len(given) == 1 and (tensor := given.pop()):
                tensors.append(tensor)
        if olds or news or len(tensors) < len(slots):  # Not just variables that stay in place.
            return super().bind(inputs, targets)
        variables = StreamVariables(slots, tensors)
        return lambda arrays, places=None: self._checked(
            *self._in_a_context(lambda context: context.step(arrays, variables, places))
        )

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
        return self._in_a_context(lambda context: context.run(inputs, targets, times))

    def _in_a_context(self, job: _Job) -> _Result:
        forking.refuse_if_inherited()
        try:
            return self.contexts.use(self._run_in, job)
        except cl.Error as error:
            raise as_driver_error(error) from error

    def _run_in(self, slot: Slot[ExecutionContext], job: _Job) -> _Result:
        context = slot.resource or ExecutionContext(self._device, self.loaded)
        slot.resource = None  # A failure may leave work in its queue, and wrong counters.
        result = job(context)
        slot.resource = context
        return result

    def _warm_up(self, slot: Slot[ExecutionContext], plan: Plan) -> int:
        """Drivers finish compiling at the first launch, and such a failure belongs to `compile`.

        It returns the size of the context that it makes.
        """
        slot.resource = context = ExecutionContext(self._device, self.loaded)
        zeros = [np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in plan.inputs]
        context.step(zeros, context.variables.for_warm_up(), None)
        return context.device_bytes

    def _own(self, tensor: DeviceTensor | None) -> OpenCLTensor | None:
        if isinstance(tensor, OpenCLTensor) and tensor.buffer.context == self._device.context:
            return tensor
        return None

    def _checked(self, outputs: list[Array], fault: int) -> list[Array]:
        if fault:
            raise invalid(self._plan.faults[str(fault)])
        return outputs
