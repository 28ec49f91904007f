"""All that a run needs but the weights, as plain data that a cache can hold."""

import json
import math
from dataclasses import astuple, dataclass
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from nndriver.backend.contract import KernelTime
from nndriver.graph.ir import Tensor, Variable
from nndriver.model.types import Array, Shape
from nndriver_opencl.kernels.frames import (
    PERSISTENT_NAME,
    PLACE_BYTES,
    bindings_of,
    lone_source,
    persistent_source,
)
from nndriver_opencl.kernels.packing import PACKINGS, Weight
from nndriver_opencl.kernels.writer import FAULT, Binding, Kernel, VariableBuffer
from nndriver_opencl.planning import work
from nndriver_opencl.planning.launches import share_launches
from nndriver_opencl.planning.schedule import Schedule
from nndriver_opencl.targets.hardware import ALIGNMENT


class Launch(NamedTuple):
    """One program and its arguments: a lone kernel, or a persistent one with many steps."""

    name: str
    source: str
    groups: int
    group_size: int
    bindings: list[int]
    """Positions in a list of the plan's weights, and then each variable's old and new value."""
    arguments: list[int | None]
    """Of a lone kernel: each one's offset in units of ALIGNMENT, or None for its next binding."""
    places_offset: int
    """Of a persistent kernel: where in the constants it expects the places of its bindings."""
    awaited: list[list[int]]
    """For each step of a persistent kernel. Empty for a lone one."""


class Slot(NamedTuple):
    """An input or an output, and its place in the arena."""

    dtype: str
    shape: Shape
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class VariableSlot(NamedTuple):
    """A variable, and its positions among the graph's inputs and outputs."""

    dtype: str
    shape: Shape
    nbytes: int
    input: int | None
    output: int | None
    offset: int | None
    """Of its new value in the arena. None if there is none, or a kernel writes it in place."""
    is_patched: bool
    """A kernel writes just a slice of the new value, so its buffer must start as the old one."""


@dataclass(frozen=True)
class Plan:
    """A graph as launches, with the place of every tensor and how to pack each weight."""

    launches: list[Launch]
    kernels: list[KernelTime]
    """In the order of their launches and steps, with no times yet."""
    inputs: list[Slot]
    outputs: list[Slot]
    """Neither has the variables."""
    variables: list[VariableSlot]
    reports_faults: bool
    """The last output is then FAULT."""
    faults: dict[str, str]
    arena_size: int
    weights: list[Weight]
    constants: Array
    """The bytes of the small ones, such as biases and tables."""

    def to_bytes(self) -> bytes:
        fields = {
            **vars(self),
            "kernels": [astuple(kernel) for kernel in self.kernels],
            "weights": [(n, type(each).__name__, vars(each)) for n, each in self.weights],
            "constants": None,
        }
        header = json.dumps(fields).encode()
        return b"".join((len(header).to_bytes(8), header, self.constants.data))

    @classmethod
    def from_bytes(cls, content: memoryview) -> "Plan":
        end = 8 + int.from_bytes(content[:8])
        fields = json.loads(bytes(content[8:end]))
        fields["launches"] = [Launch(*each) for each in fields["launches"]]
        fields["kernels"] = [
            KernelTime(n, tuple(ops), *rest) for n, ops, *rest in fields["kernels"]
        ]
        fields["weights"] = [Weight(n, PACKINGS[kind](**its)) for n, kind, its in fields["weights"]]
        for side in ("inputs", "outputs"):
            fields[side] = [Slot(dtype, tuple(shape), at) for dtype, shape, at in fields[side]]
        fields["variables"] = [
            VariableSlot(dtype, tuple(shape), *rest) for dtype, shape, *rest in fields["variables"]
        ]
        fields["constants"] = np.frombuffer(content[end:], np.uint8)
        return cls(**fields)


def plan_of(schedule: Schedule, fewest_launches: bool = False) -> Plan:
    kernels, offsets = schedule.kernels, schedule.offsets
    weights = [each for each in bindings_of(kernels) if isinstance(each, Weight)]
    buffers = starmap(VariableBuffer, product(range(len(schedule.variables)), (False, True)))
    bindings: list[Binding] = [*weights, *buffers]
    positions = {binding: position for position, binding in enumerate(bindings)}
    launches, constants_size = [], schedule.constants_size
    for steps, awaited in share_launches(kernels, offsets, fewest_launches):
        if awaited:
            launches.append(_persistent_launch(steps, awaited, schedule, positions, constants_size))
            constants_size += PLACE_BYTES * len(launches[-1].bindings)
        else:
            launches.append(_lone_launch(steps[0], schedule, positions))
    constants = np.zeros(max(constants_size, 1), np.uint8)
    for tensor, offset in offsets.items():
        if tensor.data is not None:
            np.ndarray(tensor.shape, tensor.dtype, constants, offset)[...] = tensor.data

    def slots(tensors: tuple[Tensor, ...]) -> list[Slot]:
        kept = {tensor for each in schedule.variables for tensor in (each.old, each.new)}
        return [Slot(t.dtype.name, t.shape, offsets[t]) for t in tensors if t not in kept]

    return Plan(
        launches,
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
        [_variable_slot(each, schedule) for each in schedule.variables],
        FAULT in offsets,
        {str(code): error.message for kernel in kernels for code, error in kernel.faults.items()},
        schedule.arena_size,
        weights,
        constants,
    )


def _variable_slot(variable: Variable, schedule: Schedule) -> VariableSlot:
    old, new = variable.old, variable.new
    either = old or new
    assert either is not None
    return VariableSlot(
        either.dtype.name,
        either.shape,
        either.nbytes,
        None if old is None else schedule.inputs.index(old),
        None if new is None else schedule.outputs.index(new),
        None if new is None else schedule.offsets.get(new),
        variable in schedule.patched,
    )


def _lone_launch(kernel: Kernel, schedule: Schedule, positions: dict[Binding, int]) -> Launch:
    writes_variable = kernel.output in kernel.bindings
    return Launch(
        kernel.name,
        lone_source(kernel, schedule.offsets.get(FAULT) if writes_variable else None),
        kernel.groups,
        kernel.group_size,
        [positions[each] for each in kernel.bindings.values()],
        arguments=[
            None if each in kernel.bindings else schedule.offsets[each] // ALIGNMENT
            for each in kernel.arguments
        ],
        places_offset=0,
        awaited=[],
    )


def _persistent_launch(
    steps: list[Kernel],
    awaited: list[list[int]],
    schedule: Schedule,
    positions: dict[Binding, int],
    places_offset: int,
) -> Launch:
    hardware = steps[0].target.hardware
    return Launch(
        PERSISTENT_NAME,
        persistent_source(steps, awaited, schedule.offsets, places_offset, hardware),
        hardware.resident_groups,
        hardware.group_size,
        [positions[each] for each in bindings_of(steps)],
        arguments=[],
        places_offset=places_offset,
        awaited=awaited,
    )
