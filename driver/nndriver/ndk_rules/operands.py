"""ANeuralNetworksOperandType, and the size that it implies."""

import math
from collections.abc import Sequence

from nndriver.engine.buffers import from_dimensions
from nndriver.errors import require
from nndriver.model.structure import check_rank, check_type
from nndriver.model.subgraph import Operand
from nndriver.model.types import Lifetime, OperandType, Shape, is_known

_TYPES = {kind.code: kind for kind in OperandType if not kind.is_extension}


def shape_of(dimensions: Sequence[int]) -> Shape | None:
    check_rank(dimensions)
    return from_dimensions(dimensions)


def dimensions_of(shape: Shape | None) -> list[int]:
    """The inverse of `shape_of`."""
    return [max(extent, 0) for extent in shape or ()]


def declared_operand(code: int, dimensions: Sequence[int], scale: float, zero: int) -> Operand:
    require(code in _TYPES, f"unknown operand type {code!r}")
    kind = _TYPES[code]
    shape = shape_of(dimensions) or (None if kind.is_tensor else ())
    check_type(operand := Operand(kind, shape, Lifetime.TEMPORARY_VARIABLE, scale, zero))
    return operand


def byte_size(operand: Operand) -> int | None:
    """None while an extent or the rank is unknown."""
    shape = operand.shape
    return math.prod(shape) * operand.type.dtype.itemsize if is_known(shape) else None
