"""Builds nodes from expressions, for operators that are made of others."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nndriver.budget import OBJECT_BYTES, Charge
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.model.types import Array, Shape
from nndriver.operators.attributes import (
    Axis,
    Cast,
    Clamp,
    Dense,
    Gather,
    Pad,
    Reduce,
    Slice,
    Transpose,
)
from nndriver.operators.elementwise import COMPARISONS


def constant(values: ArrayLike, dtype: DTypeLike) -> Tensor:
    array = _charged(np.size(values) * np.dtype(dtype).itemsize, lambda: np.asarray(values, dtype))
    return Tensor(array.dtype, array.shape, data=array)


def _charged(size: int, make: Callable[[], Array]) -> Array:
    """Charges for a rearranged constant, as many operations may each copy the same weights."""
    if size <= OBJECT_BYTES:
        return make()
    charge = Charge(size, "a constant that is worked out from the model")
    array = make()
    owner = array.base if isinstance(array.base, np.ndarray) else array
    if owner.base is None:  # Otherwise it is a view of the model's own bytes.
        charge.tie_to(owner)
    return array


def slices_of(taken: Slice) -> tuple[slice, ...]:
    return tuple(
        slice(start, stop if (stop := start + step * count) >= 0 else None, step)
        for start, step, count in zip(taken.start, taken.step, taken.count, strict=True)
    )


class NodeBuilder:
    """Appends nodes to a list. Constants are rearranged at once, and so cost nothing to run."""

    def __init__(self, origin: int, for_query: bool = False) -> None:
        """Nodes `for_query` are only shown to a backend, and never run."""
        self.nodes: list[Node] = []
        self._origin = origin
        self._for_query = for_query

    def add(
        self,
        op: str,
        inputs: Sequence[Tensor],
        like: Tensor,
        shape: Shape,
        attributes: object = None,
    ) -> Tensor:
        """A node whose output has that shape, and the type and quantization of `like`."""
        output = replace(like, shape=shape, data=None)
        self.nodes.append(Node(op, tuple(inputs), (output,), attributes, self._origin))
        return output

    def float_weights(self, shape: Shape, make: Callable[[], Array]) -> Tensor:
        """A large float32 constant. In a query it is zeros, which take no memory."""
        if self._for_query:
            data = np.broadcast_to(np.float32(0), shape)
        else:
            data = _charged(4 * math.prod(shape), make)
        return Tensor(data.dtype, shape, data=data)

    def deliver(self, value: Tensor, output: Tensor) -> None:
        """Makes an existing tensor hold the value's stored elements."""
        self.nodes.append(Node("RESHAPE", (value,), (output,), None, self._origin))

    def apply(
        self, op: str, first: Tensor, *others: Tensor | float, attributes: object = None
    ) -> Tensor:
        """An elementwise node. A number stands for a constant of the first operand's type."""
        inputs = [
            first,
            *(o if isinstance(o, Tensor) else constant(o, first.dtype) for o in others),
        ]
        like = constant(False, bool) if op in COMPARISONS else inputs[op == "SELECT"]
        shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
        return self.add(op, inputs, like, shape, attributes)

    def clamp(self, data: Tensor, low: float, high: float) -> Tensor:
        return self.apply("CLAMP", data, attributes=Clamp(low, high))

    def cast(self, data: Tensor, dtype: DTypeLike) -> Tensor:
        like = constant(0, dtype)
        if data is OMITTED or data.dtype == like.dtype:
            return data
        if data.data is not None and data.is_float and like.is_float:
            return constant(data.data, dtype)
        return self.add("CAST", [data], like, data.shape, Cast(wraps=True))

    def reduce(self, op: str, data: Tensor, axis: int) -> Tensor:
        """The reduced axis stays, with an extent of 1."""
        axis %= len(data.shape)
        shape = (*data.shape[:axis], 1, *data.shape[axis + 1 :])
        like = constant(0, np.int32) if op.startswith("ARG") else data
        return self.add(op, [data], like, shape, Reduce((axis,)))

    def dense(self, rows: Tensor, weights: Tensor, bias: Tensor = OMITTED) -> Tensor:
        shape = (*rows.shape[:-1], weights.shape[0])
        return self.add("FULLY_CONNECTED", [rows, weights, bias], rows, shape, Dense())

    def gather(self, data: Tensor, indexes: Tensor, axis: int, batch_axes: int = 0) -> Tensor:
        shape = (*data.shape[:axis], *indexes.shape[batch_axes:], *data.shape[axis + 1 :])
        return self.add("GATHER", [data, indexes], data, shape, Gather(axis, batch_axes))

    def reshape(self, data: Tensor, shape: Sequence[int], like: Tensor | None = None) -> Tensor:
        """Reshapes. One extent may be -1. `like` gives the stored values another quantization."""
        known = math.prod(extent for extent in shape if extent != -1)
        whole = tuple(data.size // max(known, 1) if extent == -1 else extent for extent in shape)
        if data.data is not None:
            return replace(like or data, shape=whole, data=data.data.reshape(whole))
        return self.add("RESHAPE", [data], like or data, whole)

    def transpose(self, data: Tensor, order: Sequence[int]) -> Tensor:
        shape = tuple(data.shape[axis] for axis in order)
        return self._move(
            "TRANSPOSE", data, shape, Transpose(tuple(order)), lambda a: a.transpose(order)
        )

    def take(self, data: Tensor, axis: int, indexes: range) -> Tensor:
        """A slice along one axis."""
        ranges = [range(extent) for extent in data.shape]
        ranges[axis] = indexes
        starts, steps, counts = zip(*((r.start, r.step, len(r)) for r in ranges), strict=True)
        taken = Slice(starts, steps, counts)
        return self._move("SLICE", data, counts, taken, lambda array: array[slices_of(taken)])

    def tile(self, data: Tensor, multiples: Sequence[int]) -> Tensor:
        shape = tuple(extent * times for extent, times in zip(data.shape, multiples, strict=True))
        return self._move("TILE", data, shape, None, lambda array: np.tile(array, multiples))

    def broadcast(self, data: Tensor, shape: Shape) -> Tensor:
        data = self.reshape(data, (1,) * (len(shape) - len(data.shape)) + data.shape)
        if data.shape == shape:
            return data
        return self.add("TILE", [data], data, shape)  # Not folded: it may be far larger.

    def pad(self, data: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
        """Pads with the value that stands for zero."""
        shape = tuple(extent + sum(pair) for extent, pair in zip(data.shape, margins, strict=True))
        attributes = Pad(tuple(before for before, _ in margins))
        return self._move(
            "PAD",
            data,
            shape,
            attributes,
            lambda a: np.pad(a, margins, constant_values=data.zero_point),
        )

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        first, shape = parts[0], list(parts[0].shape)
        if len(parts) == 1:
            return first
        shape[axis] = sum(part.shape[axis] for part in parts)
        arrays = [part.data for part in parts if part.data is not None]
        if len(arrays) == len(parts):
            joined = _charged(sum(a.nbytes for a in arrays), lambda: np.concatenate(arrays, axis))
            return replace(first, shape=tuple(shape), data=joined)
        return self.add("CONCATENATION", parts, first, tuple(shape), Axis(axis % len(shape)))

    def _move(
        self,
        op: str,
        data: Tensor,
        shape: Shape,
        attributes: object,
        fold: Callable[[Array], Array],
    ) -> Tensor:
        if (source := data.data) is not None:
            size = math.prod(shape) * data.dtype.itemsize
            moved = _charged(size, lambda: np.ascontiguousarray(fold(source)))
            return replace(data, shape=shape, data=moved.reshape(shape))
        return self.add(op, [data], data, shape, attributes)
