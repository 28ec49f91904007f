"""All that a run needs, as plain data that a cache can hold."""

import json
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from nndriver.backend.contract import KernelTime
from nndriver.graph.ir import Tensor
from nndriver.model.types import Array, Shape
from nndriver_opencl.kernels.frames import PERSISTENT_NAME, lone_source, persistent_source
from nndriver_opencl.kernels.writer import FAULT, Kernel
from nndriver_opencl.planning import work
from nndriver_opencl.planning.launches import awaited_steps, share_launches
from nndriver_opencl.planning.schedule import Schedule
from nndriver_opencl.targets.hardware import ALIGNMENT


class Launch(NamedTuple):
    name: str
    source: str
    groups: int
    group_size: int
    arguments: list[int]
    """Of a lone kernel."""
    awaited: list[list[int]]
    """For each step of a persistent kernel. Empty for a lone one."""


class Slot(NamedTuple):
    """An input or an output, and its place in the arena."""

    dtype: str
    shape: Shape
    offset: int


@dataclass(frozen=True)
class Plan:
    launches: list[Launch]
    kernels: list[KernelTime]
    """In the order of their launches and steps, with no times yet."""
    inputs: list[Slot]
    outputs: list[Slot]
    reports_faults: bool
    """The last output is then FAULT."""
    faults: dict[str, str]
    arena_size: int
    constants: Array

    def to_bytes(self) -> bytes:
        kernels = [astuple(kernel) for kernel in self.kernels]
        header = json.dumps({**vars(self), "kernels": kernels, "constants": None}).encode()
        return b"".join((len(header).to_bytes(8), header, self.constants.data))

    @classmethod
    def from_bytes(cls, content: memoryview) -> "Plan":
        end = 8 + int.from_bytes(content[:8])
        fields = json.loads(bytes(content[8:end]))
        fields["launches"] = [Launch(*each) for each in fields["launches"]]
        fields["kernels"] = [
            KernelTime(n, tuple(ops), *rest) for n, ops, *rest in fields["kernels"]
        ]
        for side in ("inputs", "outputs"):
            fields[side] = [Slot(dtype, tuple(shape), at) for dtype, shape, at in fields[side]]
        fields["constants"] = np.frombuffer(content[end:], np.uint8)
        return cls(**fields)


def plan_of(schedule: Schedule, fewest_launches: bool = False) -> Plan:
    kernels, offsets = schedule.kernels, schedule.offsets
    constants = np.zeros(max(schedule.constants_size, 1), np.uint8)
    for tensor, offset in offsets.items():
        if tensor.data is not None:
            np.ndarray(tensor.shape, tensor.dtype, constants, offset)[...] = tensor.data

    def slots(tensors: tuple[Tensor, ...]) -> list[Slot]:
        return [Slot(each.dtype.name, each.shape, offsets[each]) for each in tensors]

    return Plan(
        [_launch(steps, schedule) for steps in share_launches(kernels, fewest_launches)],
        [
            KernelTime(
                kernel.name,
                kernel.operations,
                0,
                bytes_moved=work.bytes_moved(kernel.group, kernel.target),
                arithmetic=work.arithmetic(kernel.group),
            )
            for kernel in kernels
        ],
        slots(schedule.inputs),
        slots(schedule.outputs),
        FAULT in offsets,
        {str(code): error.message for kernel in kernels for code, error in kernel.faults.items()},
        schedule.arena_size,
        constants,
    )


def _launch(steps: list[Kernel], schedule: Schedule) -> Launch:
    kernel, hardware = steps[0], steps[0].target.hardware
    if hardware.persistent:
        awaited = awaited_steps(steps, schedule.offsets)
        source = persistent_source(steps, awaited, schedule.offsets, hardware)
        return Launch(
            PERSISTENT_NAME, source, hardware.resident_groups, hardware.group_size, [], awaited
        )
    arguments = [schedule.offsets[tensor] // ALIGNMENT for tensor in kernel.arguments]
    return Launch(kernel.name, lone_source(kernel), kernel.groups, kernel.group_size, arguments, [])
