"""Expands a sparse constant."""

import math
from typing import Any

import numpy as np

from nndriver.budget import check_room
from nndriver.errors import require
from nndriver.formats.tflite import schema
from nndriver.model.types import Array, Shape


def densify(values: Array, shape: Shape, sparsity: Any) -> Array:
    """The dense elements. The sparse form is a tree with a level for each axis and block axis."""
    order = [int(axis) for axis in sparsity.traversalOrder]
    blocked = [] if sparsity.blockMap is None else [int(axis) for axis in sparsity.blockMap]
    levels = sparsity.dimMetadata
    require(sorted(order) == list(range(len(shape) + len(blocked))), "its sparse layout is invalid")
    block = [1] * len(shape)
    for number, axis in enumerate(blocked):
        block[axis] = levels[order.index(len(shape) + number)].denseSize

    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    steps = [stride * size for stride, size in zip(strides, block, strict=True)]
    steps += [strides[axis] for axis in blocked]
    offsets = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.format == schema.DimensionType.DENSE:
            require(
                0 < level.denseSize * len(offsets) <= math.prod(shape),
                "its sparse layout is invalid",
            )
            check_room(level.denseSize * offsets.nbytes, "its sparse layout")
            offsets = np.add.outer(offsets, np.arange(level.denseSize) * steps[axis]).ravel()
        else:
            counts: Array = np.diff(np.asarray(level.arraySegments.values, np.int64))
            indexes = np.asarray(
                [] if level.arrayIndices.values is None else level.arrayIndices.values, np.int64
            )
            require(
                counts.sum() == len(indexes) and np.all(counts >= 0), "its sparse layout is invalid"
            )
            offsets = np.repeat(offsets, counts) + indexes * steps[axis]
    require(len(offsets) == len(values) and np.all(offsets >= 0), "its sparse layout is invalid")
    check_room(math.prod(shape) * values.itemsize, "a copy of its dense weights")
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[offsets] = values
    return dense
