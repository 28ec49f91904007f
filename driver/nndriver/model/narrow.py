"""Weights that are stored in fewer bits than the float32 in which they are used."""

from enum import Enum
from typing import Any

import numpy as np

from nndriver.model.types import Array, OperandType


class Encoding(Enum):
    """How one weight is stored. Each member has its code in an operation list.

    Weights of under 8 bits share bytes, with the first in the low bits, and each row starts a byte.
    """

    INT8 = 0, 8, OperandType.TENSOR_INT8
    UINT8 = 1, 8, OperandType.TENSOR_UINT8
    INT4 = 2, 4, OperandType.TENSOR_UINT8
    UINT4 = 3, 4, OperandType.TENSOR_UINT8
    INT2 = 4, 2, OperandType.TENSOR_UINT8
    FLOAT16 = 5, 16, OperandType.TENSOR_FLOAT16
    BFLOAT16 = 6, 16, OperandType.TENSOR_UINT16

    def __init__(self, code: int, bits: int, container: OperandType) -> None:
        self.code = code
        self.bits = bits
        self.container = container
        """The type of the tensor that holds such weights."""
        self.dtype: np.dtype[Any] = container.dtype
        self.is_float = bits == 16
        self.is_signed = not self.name.startswith("U")

    def columns(self, depth: int) -> int:
        """How many elements of `container` hold a row of `depth` weights."""
        return depth if self.bits >= 8 else -(-depth * self.bits // 8)


def unpack(encoding: Encoding, depth: int, rows: Array) -> Array:
    """One array element for each weight."""
    if encoding.bits >= 8:
        return rows
    stored = rows.view(np.int8) if encoding.is_signed else rows
    spare = 8 - encoding.bits
    fields = [stored << (spare - low) >> spare for low in range(0, 8, encoding.bits)]
    return np.stack(fields, -1).reshape(*rows.shape[:-1], rows.shape[-1] * len(fields))[..., :depth]


def pack(encoding: Encoding, weights: Array) -> Array:
    """The inverse of `unpack`, for a matrix."""
    if encoding.bits >= 8:
        return np.ascontiguousarray(weights)
    rows = np.zeros((len(weights), encoding.columns(weights.shape[1])), np.uint8)
    per_byte = 8 // encoding.bits
    for place in range(per_byte):
        fields = weights[:, place::per_byte].view(np.uint8) & (2**encoding.bits - 1)
        rows[:, : fields.shape[1]] |= fields << place * encoding.bits
    return rows


def widen(
    encoding: Encoding, depth: int, weights: Array, scales: Array, zero_points: Array
) -> Array:
    """The float32 matrix that the weights stand for. Absent scales or zero points are empty."""
    if encoding is Encoding.BFLOAT16:
        return np.left_shift(weights, 16, dtype=np.uint32).view(np.float32)
    real = unpack(encoding, depth, weights).astype(np.float32, order="C")
    if scales.size:
        blocks = real.reshape(*scales.shape, -1)
        with np.errstate(all="ignore"):
            if zero_points.size:
                blocks -= zero_points[..., None]
            blocks *= scales[..., None]
    return real
