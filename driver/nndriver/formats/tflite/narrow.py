"""Reads a constant of narrow weights as a matrix, without widening it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nndriver.errors import require
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.reader import NotModelled, integers, type_name
from nndriver.formats.tflite.scope import Scope
from nndriver.model.narrow import Encoding, pack, unpack, widen
from nndriver.model.structure import check_size
from nndriver.model.types import Array, Shape

_ABSENT = np.zeros((0, 0), np.float32)
_EXACT_IN_FLOAT16 = 2048


@dataclass(frozen=True)
class NarrowMatrix:
    """A tensor with a row for each index of all its axes but the last.

    Scales and zero points are [rows, blocks], or have one row if all rows share them, or are empty.
    """

    encoding: Encoding
    depth: int
    weights: Array
    scales: Array
    zero_points: Array

    def transposed(self) -> "NarrowMatrix":
        """A copy, which is as narrow."""
        if len(self.scales) > 1 or self.scales.shape[1] not in (0, 1, self.depth):
            raise NotModelled("its weights are not quantized by output channel")
        weights = pack(self.encoding, unpack(self.encoding, self.depth, self.weights).T)
        return NarrowMatrix(
            self.encoding, len(self.weights), weights, self.scales.T, self.zero_points.T
        )

    def for_each_row(self) -> tuple[Array, Array]:
        """The scales and the zero points, as [rows, blocks]."""
        scales, zero_points = (
            _broadcast(each, (len(self.weights), each.shape[1])) if each.size else each
            for each in (self.scales, self.zero_points)
        )
        return scales, zero_points

    def widened(self) -> Array:
        return widen(self.encoding, self.depth, self.weights, *self.for_each_row())


def _broadcast(array: Array, shape: Shape) -> Array:
    """NumPy's is slow even where there is nothing to do."""
    return array if array.shape == shape else np.broadcast_to(array, shape)


def is_narrow(scope: Scope, index: int) -> bool:
    """Whether the tensor is a dense constant of a narrow type."""
    if index < 0 or type_name(tensor := scope.tensor(index)) not in Encoding.__members__:
        return False
    return scope.is_stored(index) and tensor.sparsity is None and 0 not in integers(tensor.shape)


def read_matrix(scope: Scope, index: int) -> NarrowMatrix:
    """For a tensor that `is_narrow`. The weights are a view, unless rows start inside bytes."""
    tensor = scope.tensor(index)
    encoding, shape = Encoding[type_name(tensor)], integers(tensor.shape) or (1,)
    require(min(shape) > 0, f"shape {list(shape)} is negative")
    check_size(shape, encoding.dtype.itemsize)
    count, depth, data = math.prod(shape), shape[-1], scope.file.stored_bytes(tensor)
    size = encoding.columns(count) * encoding.dtype.itemsize
    require(len(data) >= size, f"tensor {index} needs {size} bytes of data, but has {len(data)}")
    weights = np.frombuffer(data[:size], encoding.dtype)
    if depth * encoding.bits % 8 or not weights.flags.aligned:
        scope.file.charge.add(max(size, count), "an aligned copy of its weights")
        weights = pack(encoding, unpack(encoding, count, weights).reshape(-1, depth).copy())
    matrix = NarrowMatrix(encoding, depth, weights.reshape(count // depth, -1), _ABSENT, _ABSENT)
    if encoding.is_float:
        return matrix
    parameters = tensor.quantization or schema.QuantizationParametersT()
    if parameters.details is None:
        scales, zero_points = _by_channel(parameters, shape)
    else:
        scales, zero_points = _by_block(scope, parameters.details, shape)
    if not zero_points.any():
        return replace(matrix, scales=scales)
    if np.abs(zero_points.astype(np.float64)).max() > _EXACT_IN_FLOAT16:
        raise NotModelled("its zero points are out of range")
    kind = np.float32 if zero_points.dtype == np.float32 else scales.dtype
    return replace(matrix, scales=scales.astype(kind), zero_points=zero_points.astype(kind))


def _by_channel(parameters: Any, shape: Shape) -> tuple[Array, Array]:
    scales = np.asarray(() if parameters.scale is None else parameters.scale, np.float32)
    zero_points = np.asarray([0] if parameters.zeroPoint is None else parameters.zeroPoint)
    axis = parameters.quantizedDimension
    fits = scales.size == 1 or (0 <= axis < len(shape) and shape[axis] == scales.size)
    if not fits or zero_points.size not in (1, scales.size):
        raise NotModelled("its weights' scales do not fit their shape")

    def arranged(values: Array) -> Array:
        values = _broadcast(values, scales.shape)
        if scales.size == 1 or axis == len(shape) - 1:
            return values.reshape(1, -1)
        along = values.reshape(-1, *(1,) * (len(shape) - 2 - axis))
        return _broadcast(along, shape[:-1]).reshape(-1, 1)

    return arranged(scales), arranged(zero_points) if zero_points.any() else _ABSENT


def _by_block(scope: Scope, details: Any, shape: Shape) -> tuple[Array, Array]:
    if not isinstance(details, schema.BlockwiseQuantizationT):
        raise NotModelled("it has a tensor with custom quantization")
    *across, size = integers(getattr(details, "blockShape", None)) or (details.blockSize,)
    if size < 1 or shape[-1] % size or any(extent != 1 for extent in across):
        raise NotModelled("its weights' blocks do not divide their rows")
    grid = math.prod(shape[:-1]), shape[-1] // size

    def values(index: int) -> Array:
        tensor = scope.tensor(index)
        if type_name(tensor) == "BFLOAT16" and is_narrow(scope, index):
            array = read_matrix(scope, index).widened()
        else:
            require(scope.is_stored(index), f"tensor {index}, which quantizes blocks, has no value")
            array = scope.file.constant(tensor).value()
        if array.dtype.kind not in "fiu" or array.shape not in (
            *(grid, (math.prod(grid),)),
            (*shape[:-1], grid[1]),
        ):
            raise NotModelled("its weights' scales do not fit their blocks")
        return array.reshape(grid)

    scales = values(details.scales)
    if scales.dtype not in (np.float16, np.float32):
        raise NotModelled(f"its weights' scales are {scales.dtype}")
    return scales, _ABSENT if details.zeroPoints < 0 else values(details.zeroPoints)
