"""Operand types, lifetimes and shapes."""

from enum import Enum, auto
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

UNKNOWN = -1
"""An extent that is known only at run time."""


def is_known(shape: Shape | None) -> TypeGuard[Shape]:
    return shape is not None and UNKNOWN not in shape


def fits(shape: Shape, pattern: Shape | None) -> bool:
    """Whether `shape` has the rank and the extents that `pattern` fixes."""
    return pattern is None or (
        len(shape) == len(pattern)
        and all(wanted in (UNKNOWN, extent) for extent, wanted in zip(shape, pattern, strict=True))
    )


def shape_text(shape: Shape | None) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join("?" if extent == UNKNOWN else str(extent) for extent in shape) + "]"


_FIRST_EXTENSION_CODE = 1 << 16


class OperandType(Enum):
    """Each member has the HAL's code and the NumPy type of its elements."""

    FLOAT32 = 0, "float32"
    INT32 = 1, "int32"
    UINT32 = 2, "uint32"
    TENSOR_FLOAT32 = 3, "float32"
    TENSOR_INT32 = 4, "int32"
    TENSOR_QUANT8_ASYMM = 5, "uint8"
    BOOL = 6, "bool"
    TENSOR_QUANT16_SYMM = 7, "int16"
    TENSOR_FLOAT16 = 8, "float16"
    TENSOR_BOOL8 = 9, "bool"
    FLOAT16 = 10, "float16"
    TENSOR_QUANT8_SYMM_PER_CHANNEL = 11, "int8"
    TENSOR_QUANT16_ASYMM = 12, "uint16"
    TENSOR_QUANT8_SYMM = 13, "int8"
    TENSOR_QUANT8_ASYMM_SIGNED = 14, "int8"
    SUBGRAPH = 15, "uint32"

    TENSOR_INT64 = _FIRST_EXTENSION_CODE, "int64"
    TENSOR_INT16 = _FIRST_EXTENSION_CODE + 1, "int16"
    TENSOR_INT8 = _FIRST_EXTENSION_CODE + 2, "int8"
    TENSOR_UINT8 = _FIRST_EXTENSION_CODE + 3, "uint8"
    TENSOR_UINT32 = _FIRST_EXTENSION_CODE + 4, "uint32"
    TENSOR_UINT16 = _FIRST_EXTENSION_CODE + 5, "uint16"
    # The rest only pass between opaque operations, but for the complex64 of a spectrum.
    TENSOR_UINT64 = _FIRST_EXTENSION_CODE + 6, "uint64"
    TENSOR_FLOAT64 = _FIRST_EXTENSION_CODE + 7, "float64"
    TENSOR_COMPLEX64 = _FIRST_EXTENSION_CODE + 8, "complex64"
    TENSOR_COMPLEX128 = _FIRST_EXTENSION_CODE + 9, "complex128"
    TENSOR_STRING = _FIRST_EXTENSION_CODE + 10, "object"
    TENSOR_QUANT16_ASYMM_SIGNED = _FIRST_EXTENSION_CODE + 11, "int16"

    def __init__(self, code: int, dtype: str) -> None:
        self.code = code
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.is_tensor = self._name_.startswith("TENSOR_")
        self.is_quantized = "_QUANT" in self._name_
        self.is_asymmetric = "_ASYMM" in self._name_

    @property
    def is_opaque(self) -> bool:
        return self.code >= _FIRST_EXTENSION_CODE + 6

    @property
    def is_extension(self) -> bool:
        return self.code >= _FIRST_EXTENSION_CODE


class Lifetime(Enum):
    """The HAL's OperandLifeTime: where an operand's value comes from."""

    TEMPORARY_VARIABLE = 0
    SUBGRAPH_INPUT = auto()
    SUBGRAPH_OUTPUT = auto()
    CONSTANT_COPY = auto()
    CONSTANT_POOL = auto()
    NO_VALUE = auto()
    SUBGRAPH = auto()

    def __init__(self, code: int) -> None:
        self.is_constant = self._name_.startswith("CONSTANT_")
        self.has_data = self.is_constant or self._name_ == "SUBGRAPH"
        self.is_computed = self._name_ in ("TEMPORARY_VARIABLE", "SUBGRAPH_OUTPUT")
