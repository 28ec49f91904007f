"""Rearrangements, as reshapes, transposes, slices and gathers."""

import math
from dataclasses import replace

import numpy as np

from nndriver.budget import check_room
from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.hybrid import dequantized
from nndriver.graph.decompositions.registry import decomposes
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.sampling import nearest_positions
from nndriver.operators.attributes import Axis, Blocks, Mirror, Resize, Shuffle, Top

_INDEX_BYTES = 32  # While one is worked out.


@decomposes("SHAPE", into=[])
def _shape(build: NodeBuilder, node: Node) -> Tensor:
    return constant(node.inputs[0].shape, node.output.dtype)


@decomposes("RANK", into=[])
def _rank(build: NodeBuilder, node: Node) -> Tensor:
    return constant(len(node.inputs[0].shape), node.output.dtype)


@decomposes("SET_ROW", into=["GATHER", "EQUAL", "SELECT"])
def _set_row(build: NodeBuilder, node: Node) -> Tensor:
    data, row, index = node.inputs
    check_room(_INDEX_BYTES * data.shape[0], "its indexes")
    numbers = constant(np.arange(data.shape[0]), np.int32)
    checked = build.gather(numbers, build.reshape(index, (1,)), 0)  # It fails if out of range.
    along = (-1,) + (1,) * (len(data.shape) - 1)
    return build.apply(
        "SELECT", build.reshape(build.apply("EQUAL", numbers, checked), along), row, data
    )


@decomposes("BROADCAST_TO", into=["TILE"])
def _broadcast(build: NodeBuilder, node: Node) -> Tensor:
    return build.broadcast(node.inputs[0], node.output.shape)


@decomposes("PACK", into=["CONCATENATION"])
def _pack(build: NodeBuilder, node: Node) -> Tensor:
    axis, shape = node.attributes_as(Axis).axis, node.inputs[0].shape
    parts = [
        build.reshape(each, (*shape[:axis], 1, *shape[axis:]), node.output) for each in node.inputs
    ]
    return build.concatenate(parts, axis)


@decomposes(
    "CONCATENATION",
    into=["CONCATENATION"],
    when=lambda n: not (n.late or all(t.shape for t in n.inputs)),
)
def _join_scalars(build: NodeBuilder, node: Node) -> Tensor:
    parts = [build.reshape(each, [-1]) for each in node.inputs]
    return build.add(node.op, parts, node.output, node.output.shape, node.attributes)


@decomposes("SPLIT", into=["SLICE"])
def _split(build: NodeBuilder, node: Node) -> list[Tensor]:
    data, axis = node.inputs[0], node.attributes_as(Axis).axis
    parts, start = [], 0
    for output in node.outputs:
        size = output.shape[axis] if len(output.shape) == len(data.shape) else 1
        parts.append(build.take(data, axis, range(start, start + size)))
        start += size
    return parts


@decomposes("DEPTH_TO_SPACE", into=["TRANSPOSE"])
def _depth_to_space(build: NodeBuilder, node: Node) -> Tensor:
    data, block = node.inputs[0], node.attributes_as(Blocks).size[0]
    return build.transpose(
        build.reshape(data, (-1, data.shape[2], block, data.shape[3] // block)), (0, 2, 1, 3)
    )


@decomposes("CHANNEL_SHUFFLE", into=["TRANSPOSE"])
def _shuffle_channels(build: NodeBuilder, node: Node) -> Tensor:
    data, shuffle = node.inputs[0], node.attributes_as(Shuffle)
    outer, channels = math.prod(data.shape[: shuffle.axis]), data.shape[shuffle.axis]
    grouped = build.reshape(data, (outer, shuffle.groups, channels // shuffle.groups, -1))
    return build.transpose(grouped, (0, 2, 1, 3))


@decomposes("SPACE_TO_BATCH_ND", into=["PAD", "TRANSPOSE"])
def _space_to_batch(build: NodeBuilder, node: Node) -> Tensor:
    data, blocks, shape = node.inputs[0], node.attributes_as(Blocks), node.output.shape
    margins, split = [(0, 0)] * len(data.shape), [data.shape[0]]
    for axis, (size, before) in enumerate(zip(blocks.size, blocks.before, strict=True), start=1):
        margins[axis] = before, shape[axis] * size - before - data.shape[axis]
        split += [shape[axis], size]
    order = (*range(2, len(split), 2), 0, *range(1, len(split), 2), len(split))
    return build.transpose(build.reshape(build.pad(data, margins), (*split, -1)), order)


@decomposes("MIRROR_PAD", into=["GATHER"])
def _mirror_pad(build: NodeBuilder, node: Node) -> Tensor:
    data, mirror = node.inputs[0], node.attributes_as(Mirror)
    for axis, (before, total) in enumerate(zip(mirror.before, node.output.shape, strict=True)):
        extent = data.shape[axis]
        if total != extent:
            margins = before, total - extent - before
            check_room(_INDEX_BYTES * total, "its indexes")
            indexes = np.pad(
                np.arange(extent), margins, "symmetric" if mirror.repeats_edge else "reflect"
            )
            data = build.gather(data, constant(indexes, np.int32), axis)
    return data


@decomposes("RESIZE_NEAREST_NEIGHBOR", into=["GATHER"])
def _resize_nearest(build: NodeBuilder, node: Node) -> Tensor:
    data = node.inputs[0]
    for axis in (2, 1):
        check_room(_INDEX_BYTES * node.output.shape[axis], "its indexes")
        positions = nearest_positions(
            data.shape[axis], node.output.shape[axis], node.attributes_as(Resize)
        )
        data = build.gather(data, constant(positions, np.int32), axis)
    return data


@decomposes("EMBEDDING_LOOKUP", into=["GATHER", "DEQUANTIZE"])
def _embedding_lookup(build: NodeBuilder, node: Node) -> Tensor:
    lookups, values = node.inputs
    if not node.output.is_float or values.is_float:
        return build.gather(values, lookups, 0)
    if values.quantization and values.quantization.axis is not None:
        return build.gather(dequantized(build, values), lookups, 0)
    return dequantized(build, build.gather(values, lookups, 0))


@decomposes("HASHTABLE_LOOKUP", into=["EQUAL", "REDUCE_ANY", "ARGMAX", "GATHER", "SELECT", "CAST"])
def _hashtable_lookup(build: NodeBuilder, node: Node) -> list[Tensor]:
    lookups, keys, values = node.inputs
    matches = build.apply("EQUAL", build.reshape(lookups, (-1, 1)), keys)
    hits = build.reduce("REDUCE_ANY", matches, 1)
    rows = build.reshape(build.reduce("ARGMAX", matches, 1), [-1])
    found = build.gather(build.reshape(values, (keys.size, -1)), rows, 0)
    missed = replace(values, shape=(), data=np.zeros((), values.dtype))
    return [build.apply("SELECT", hits, found, missed), build.cast(hits, np.uint8)]


@decomposes("SELECT_ROWS", into=["SELECT"])
def _select_rows(build: NodeBuilder, node: Node) -> Tensor:
    condition, *choices = node.inputs
    rows = condition.size
    inputs = [build.reshape(each, (rows, -1)) for each in (condition, *choices)]
    return build.add("SELECT", inputs, node.output, inputs[1].shape)


@decomposes("TOPK_V2", into=["TOP_INDEXES", "GATHER", "SLICE", "SUB"])
def _top(build: NodeBuilder, node: Node) -> list[Tensor]:
    data, (_, like) = node.inputs[0], node.outputs
    rows = build.reshape(data, (-1, data.shape[-1]))
    (count, length), later_first = rows.shape, node.attributes_as(Top).later_first
    searched = build.take(rows, 1, range(length)[::-1]) if later_first else rows
    indexes = build.add("TOP_INDEXES", [searched], like, (count, like.shape[-1]))
    if later_first:
        indexes = build.apply("SUB", constant(length - 1, like.dtype), indexes)
    return [build.gather(rows, indexes, 1, batch_axes=1), indexes]
