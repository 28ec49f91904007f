"""Operands, operations and subgraphs, as the HAL has them."""

from dataclasses import dataclass, field

import numpy as np

from nndriver.model.types import Array, Lifetime, OperandType, Shape


@dataclass(frozen=True)
class ChannelQuantization:
    scales: tuple[float, ...]
    axis: int


@dataclass(frozen=True)
class Operand:
    type: OperandType
    shape: Shape | None
    """None is an unknown rank. Unlike in the HAL, 0 is empty and UNKNOWN is unknown."""
    lifetime: Lifetime
    scale: float = 0.0
    zero_point: int = 0
    channels: ChannelQuantization | None = None
    data: bytes = field(default=b"", repr=False)
    name: str = ""
    default_shape: Shape | None = None
    """The shape to expect where `shape` leaves it open."""

    def value(self) -> Array:
        """The read-only value of a valid constant."""
        assert self.shape is not None
        return array_from_bytes(self.data, self.type.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Operation:
    type: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Subgraph:
    operands: tuple[Operand, ...]
    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def describe_operand(self, index: int) -> str:
        name = self.operands[index].name
        return f"operand {index} ({name!r})" if name else f"operand {index}"

    def describe_operation(self, position: int) -> str:
        name = self.operations[position].type
        return f"operation {position} ({name if name.isprintable() else repr(name)})"


def array_from_bytes(data: bytes, dtype: np.dtype[np.generic]) -> Array:
    if dtype == np.bool_:  # The HAL takes any non-zero byte as true; NumPy only takes 1.
        return np.asarray(np.frombuffer(data, np.uint8) != 0)
    return np.frombuffer(data, dtype)
