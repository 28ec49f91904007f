"""One run of a compilation's steps, with tensors handed from each to the next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nndriver.errors import DriverError, ErrorStatus
from nndriver.hal.ndk.devices import CPU
from nndriver.hal.ndk.plan import Step, cpu_may_mend, warn_of_fallback
from nndriver.hal.ndk.tensors import Region, byte_size
from nndriver.hal.types import (
    DataLocation,
    ExecutionResult,
    Memory,
    Operand,
    Request,
    RequestArgument,
    Timing,
)

_FIRST_GUESS_BYTES = 4096


@dataclass(frozen=True)
class Tensor:
    region: Region
    dimensions: list[int]


Call = Callable[[Step, Request, bool], ExecutionResult]
"""Runs a step: on the CPU if the flag is set, and otherwise on its device."""


class Run:
    def __init__(
        self,
        operands: Sequence[Operand],
        given: Mapping[int, Tensor],
        scratch: dict[int, Memory],
        call: Call,
        may_fall_back: bool,
    ) -> None:
        """`given` lacks what is omitted. `scratch` holds all other outputs, from run to run."""
        self._operands, self._scratch = operands, scratch
        self._call, self._may_fall_back = call, may_fall_back
        self.tensors = dict(given)
        """By operand. Once written, a tensor has its real dimensions and length."""
        self.timing = Timing()

    def step(self, step: Step) -> None:
        """An output that is too small moves to scratch memory, so that later steps still run."""
        for index in step.outputs:
            if index not in self.tensors:
                self._move_to_scratch(index, 0)
        while not (result := self._with_fallback(step)).outputSufficientSize:
            self._make_room(step, result)
        self.timing = result.timing
        for index, shape in zip(step.outputs, result.outputShapes, strict=True):
            size = byte_size(self._operands[index], shape.dimensions) or 0
            region = self.tensors[index].region
            self.tensors[index] = Tensor(
                Region(region.memory, region.offset, size), shape.dimensions
            )

    def _with_fallback(self, step: Step) -> ExecutionResult:
        request, device = self._request(step), step.device
        try:
            return self._call(step, request, False)
        except DriverError as error:
            if not self._may_fall_back or device is CPU or not cpu_may_mend(error):
                raise
            result = self._call(step, request, True)
            if error.status is ErrorStatus.DEVICE_UNAVAILABLE:
                step.leave_to_cpu()
            warn_of_fallback(device, error)
            return result

    def _request(self, step: Step) -> Request:
        pools: dict[Memory, int] = {}

        def argument(index: int) -> RequestArgument:
            if (tensor := self.tensors.get(index)) is None:
                return RequestArgument(hasNoValue=True)
            region = tensor.region
            pool = pools.setdefault(region.memory, len(pools))
            location = DataLocation(pool, region.offset, region.length)
            return RequestArgument(False, location, tensor.dimensions)

        inputs, outputs = [*map(argument, step.inputs)], [*map(argument, step.outputs)]
        return Request(inputs, outputs, list(pools))

    def _make_room(self, step: Step, result: ExecutionResult) -> None:
        for index, shape in zip(step.outputs, result.outputShapes, strict=True):
            if not shape.isSufficient:
                # Doubled, so that a size that varies from run to run soon stops costing a retry.
                needed = byte_size(self._operands[index], shape.dimensions) or 0
                self._move_to_scratch(index, max(needed, 2 * self.tensors[index].region.length))

    def _move_to_scratch(self, index: int, at_least: int) -> None:
        operand = self._operands[index]
        exact = byte_size(operand, operand.dimensions)
        size = exact or max(at_least, _FIRST_GUESS_BYTES)
        if index not in self._scratch or self._scratch[index].size < size:
            self._scratch[index] = Memory(size)
        memory = self._scratch[index]
        self.tensors[index] = Tensor(Region(memory, 0, exact or memory.size), operand.dimensions)
