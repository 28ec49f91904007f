"""Operators that move stored elements."""

import numpy as np

from nndriver.backend.contract import INDEX_OUT_OF_RANGE, illegal_value
from nndriver.graph.builder import slices_of
from nndriver.graph.ir import Node
from nndriver.graph.quantized import CONCATENATION_GUARD_BITS
from nndriver.model.types import Array
from nndriver.operators.attributes import Axis, Blocks, Gather, Pad, Slice, Transpose
from nndriver_reference.codecs import Body, encode, in_steps_of


def reshape(node: Node, data: Array) -> Array:
    return data.reshape(node.output.shape)


def transpose(node: Node, data: Array) -> Array:
    return data.transpose(node.attributes_as(Transpose).permutation)


def concatenation(node: Node, *parts: Array) -> Array:
    output = node.output
    on_one_scale = [
        encode(output, in_steps_of(output, tensor, part, CONCATENATION_GUARD_BITS))
        for tensor, part in zip(node.inputs, parts, strict=True)
    ]
    return np.concatenate(on_one_scale, node.attributes_as(Axis).axis)


def pad(node: Node, data: Array, value: Array | None = None) -> Array:
    output, attributes = node.output, node.attributes_as(Pad)
    fill = attributes.value if value is None else value.item()
    result = np.full(output.shape, output.zero_point if fill is None else fill, output.dtype)
    result[region(attributes.before, data.shape)] = data
    return result


def space_to_depth(node: Node, data: Array) -> Array:
    batch, height, width, _ = node.output.shape
    block_height, block_width = node.attributes_as(Blocks).size
    blocks = data.reshape(batch, height, block_height, width, block_width, -1)
    return blocks.transpose(0, 1, 3, 2, 4, 5).reshape(node.output.shape)


def batch_to_space(node: Node, data: Array) -> Array:
    shape, blocks = node.output.shape, node.attributes_as(Blocks)
    spatial = len(blocks.size)
    grown = [extent * size for extent, size in zip(data.shape[1:], blocks.size, strict=False)]
    whole = np.zeros((shape[0], *grown, *shape[1 + spatial :]), data.dtype)
    by_offset = data.reshape(*blocks.size, shape[0], *data.shape[1:])
    for offset in np.ndindex(blocks.size):
        steps = (slice(start, None, size) for start, size in zip(offset, blocks.size, strict=True))
        whole[(slice(None), *steps)] = by_offset[offset]
    return whole[region((0, *blocks.before), shape)]


def take_slice(node: Node, data: Array) -> Array:
    return np.reshape(data[slices_of(node.attributes_as(Slice))], node.output.shape)


def tile(node: Node, data: Array) -> Array:
    return np.tile(
        data, [whole // part for whole, part in zip(node.output.shape, data.shape, strict=True)]
    )


def check_indexes(node: Node, indexes: Array, extents: int | tuple[int, ...]) -> None:
    if np.any((indexes < 0) | (indexes >= extents)):
        raise illegal_value(node, INDEX_OUT_OF_RANGE)


def gather(node: Node, data: Array, indexes: Array) -> Array:
    options = node.attributes_as(Gather)
    check_indexes(node, indexes, data.shape[options.axis])
    result = np.zeros(node.output.shape, data.dtype)
    for batch in np.ndindex(data.shape[: options.batch_axes]):
        result[batch] = np.take(data[batch], indexes[batch], options.axis - options.batch_axes)
    return result


def gather_nd(node: Node, data: Array, indexes: Array) -> Array:
    check_indexes(node, indexes, data.shape[: indexes.shape[-1]])
    return np.asarray(data[tuple(np.moveaxis(indexes, -1, 0))])


def region(starts: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(start, start + extent) for start, extent in zip(starts, shape, strict=False))


BODIES: dict[str, Body] = {
    "RESHAPE": reshape,
    "TRANSPOSE": transpose,
    "CONCATENATION": concatenation,
    "PAD": pad,
    "SLICE": take_slice,
    "TILE": tile,
    "GATHER": gather,
    "GATHER_ND": gather_nd,
    "SPACE_TO_DEPTH": space_to_depth,
    "BATCH_TO_SPACE_ND": batch_to_space,
}
