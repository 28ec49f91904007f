"""Operands, operations and subgraphs, as the HAL has them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from nndriver.model.content import Content
from nndriver.model.types import Array, Lifetime, OperandType, Shape

VARIABLE_TENSOR_PREFIX = "tensor:"
"""Starts the name of a variable that is a .tflite's variable tensor, and not a resource."""
SMALL_CONSTANT_BYTES = 128


@dataclass(frozen=True)
class ChannelQuantization:
    """One scale for each index along an axis."""

    scales: tuple[float, ...]
    axis: int


@dataclass(frozen=True)
class Operand:
    """A tensor or scalar of a model: its type, its role and, for a constant, its value."""

    type: OperandType
    shape: Shape | None
    """None is an unknown rank. Unlike in the HAL, 0 is empty and UNKNOWN is unknown."""
    lifetime: Lifetime
    scale: float = 0.0
    zero_point: int = 0
    channels: ChannelQuantization | None = None
    data: Content | memoryview = field(default=b"", repr=False)
    """A constant's bytes. For a .tflite file they are mostly a view of its content."""
    name: str = ""
    default_shape: Shape | None = None
    """The shape to expect where `shape` leaves it open."""

    @cached_property
    def form(self) -> Hashable:
        """All that checks look at, so that a model's equal layers are checked once.

        It leaves out the name, and a constant's value unless that is small.
        """
        size = len(self.data)
        return (
            *(self.type.code, self.lifetime._value_, self.shape, self.default_shape),
            *(self.scale, self.zero_point, self.channels),
            bytes(self.data) if size <= SMALL_CONSTANT_BYTES else size,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Views can be neither pickled nor deep-copied."""
        return vars(self) | ({"data": bytes(self.data)} if type(self.data) is memoryview else {})

    def value(self) -> Array:
        """The read-only value of a valid constant."""
        assert self.shape is not None
        return array_from_bytes(self.data, self.type.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Operation:
    """One use of an operator. Inputs and outputs are indexes of operands."""

    type: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Subgraph:
    """Operations in execution order, with their operands."""

    operands: Sequence[Operand]
    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @cached_property
    def output_positions(self) -> dict[int, int]:
        return {index: position for position, index in enumerate(self.outputs)}

    @cached_property
    def readers(self) -> dict[int, set[int]]:
        """The positions of the operations that read each operand."""
        readers: dict[int, set[int]] = {}
        for position, operation in enumerate(self.operations):
            for index in operation.inputs:
                readers.setdefault(index, set()).add(position)
        return readers

    def callees(self, position: int) -> list[int]:
        """The referenced subgraphs that an operation names."""
        operands = (self.operands[index] for index in self.operations[position].inputs)
        return [int(each.value()) for each in operands if each.lifetime is Lifetime.SUBGRAPH]

    def describe_operand(self, index: int) -> str:
        name = self.operands[index].name
        return f"operand {index} ({name!r})" if name else f"operand {index}"

    def describe_operation(self, position: int) -> str:
        name = self.operations[position].type
        return f"operation {position} ({name if name.isprintable() else repr(name)})"


@dataclass(frozen=True)
class Variables:
    """State that one run leaves for the next. It is the last inputs and outputs of a subgraph."""

    read: tuple[str, ...] = ()
    """The names of the last inputs."""
    written: tuple[str, ...] = ()
    """The names of the last outputs."""
    initialized: tuple[str, ...] = ()
    """The names of the initializer's outputs."""
    initializer: Subgraph | None = None
    zeroed: tuple[str, ...] = ()
    """Those of `read` that start as zeros, of their input's shape, with no initializer."""


def bytes_of(array: Array) -> memoryview:
    """A read-only view of the elements in row-major order. Only a strided array is copied."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data.toreadonly()


def array_from_bytes(data: Content | memoryview, dtype: np.dtype[np.generic]) -> Array:
    if dtype == np.bool_:  # The HAL takes any non-zero byte as true; NumPy only takes 1.
        return np.asarray(np.frombuffer(data, np.uint8) != 0)
    return np.frombuffer(data, dtype)
