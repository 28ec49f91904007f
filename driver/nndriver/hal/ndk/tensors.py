"""The bytes of an operand: how many there are, and where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nndriver.errors import invalid, require
from nndriver.hal.types import Memory, Operand
from nndriver.model import types

_KINDS = {kind.code: kind for kind in types.OperandType}


def dtype_of(operand: Operand) -> np.dtype[Any]:
    return _KINDS[operand.type].dtype


def byte_size(operand: Operand, dimensions: Sequence[int]) -> int | None:
    """None while a dimension or the rank is unknown."""
    if 0 in dimensions or (_KINDS[operand.type].is_tensor and not dimensions):
        return None
    return math.prod(dimensions) * dtype_of(operand).itemsize


def bytes_of(buffer: Any, dtype: np.dtype[Any]) -> types.Array:
    """A view. An array must have that type, and any other buffer is taken as it is."""
    if isinstance(buffer, np.ndarray):
        require(buffer.dtype == dtype, f"the array must be {dtype}, not {buffer.dtype}")
        require(buffer.flags.c_contiguous, "the array must be contiguous")
        return np.asarray(buffer).reshape(-1).view(np.uint8)
    try:
        return np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError):
        raise invalid(f"expected an array or bytes, not {type(buffer).__name__}") from None


@dataclass(frozen=True)
class Region:
    memory: Memory
    offset: int
    length: int

    def __post_init__(self) -> None:
        require(
            0 <= self.offset <= self.offset + self.length <= self.memory.size,
            f"{self.length} bytes at {self.offset} are outside a memory of {self.memory.size}",
        )

    @property
    def array(self) -> types.Array:
        return self.memory.array[self.offset : self.offset + self.length]
