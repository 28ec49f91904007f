"""Nodes that move elements, as LiteRT operators."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nndriver.graph.ir import Node, Tensor
from nndriver.model.types import Shape
from nndriver.operators.attributes import Axis, Blocks, Gather, Pad, Resize, Slice, Transpose
from nndriver_litert.exporter import Exporter, Translator, file_dtype, ints

_MAX_RANK = 5  # Above it, LiteRT's slicing and padding may abort the process.


def _one_axis_at_a_time(source: Shape, result: Shape) -> Iterator[tuple[int, Shape]]:
    """For each axis, a rank-3 view around it, given that earlier axes have their new extents."""
    for axis, extent in enumerate(source):
        yield axis, (math.prod(result[:axis]), extent, math.prod(source[axis + 1 :]))


def _transpose(out: Exporter, node: Node) -> Tensor:
    return out.transpose(node.inputs[0], node.attributes_as(Transpose).permutation)


def sliced(out: Exporter, data: Tensor, taken: Slice) -> Tensor:
    if len(data.shape) > _MAX_RANK:
        for axis, view in _one_axis_at_a_time(data.shape, taken.count):
            start, step, count = taken.start[axis], taken.step[axis], taken.count[axis]
            if (step, count) != (1, view[1]):
                along = Slice((0, start, 0), (1, step, 1), (view[0], count, view[2]))
                data = sliced(out, out.reshape(data, view), along)
        return out.reshape(data, taken.count)
    ends = [
        a + step * (n - 1) + (1 if step > 0 else -1)
        for a, step, n in zip(taken.start, taken.step, taken.count, strict=True)
    ]
    open_ends = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    inputs = [data, ints(taken.start), ints(ends), ints(taken.step)]
    return out.op("STRIDED_SLICE", inputs, data, taken.count, "StridedSlice", endMask=open_ends)


def _slice(out: Exporter, node: Node) -> Tensor:
    data = node.inputs[0]
    return sliced(out, data, node.attributes_as(Slice)) if data.shape else data


def tiled(out: Exporter, data: Tensor, shape: Shape) -> Tensor:
    multiples = [whole // part for whole, part in zip(shape, data.shape, strict=True)]
    return out.op("TILE", [data, ints(multiples)], data, shape) if shape else data


def padded(
    out: Exporter,
    data: Tensor,
    margins: Sequence[tuple[int, int]],
    fill: Tensor | float | None = None,
) -> Tensor:
    """Pads with the stored value `fill`, or with the value that stands for zero if that is None."""
    shape = tuple(extent + sum(pair) for extent, pair in zip(data.shape, margins, strict=True))
    if shape == data.shape:
        return data
    if len(shape) > _MAX_RANK:
        for axis, view in _one_axis_at_a_time(data.shape, shape):
            data = padded(out, out.reshape(data, view), [(0, 0), margins[axis], (0, 0)], fill)
        return out.reshape(data, shape)
    if fill is None and data.dtype.itemsize > 1 and data.zero_point:
        fill = data.zero_point  # PAD heeds the zero point only of bytes.
    if fill is None:
        return out.op("PAD", [data, ints(margins)], data, shape)
    if not isinstance(fill, Tensor):
        fill = replace(data, shape=(), data=np.array(fill, file_dtype(data)))
    return out.op("PADV2", [data, ints(margins), fill], data, shape)


def _pad(out: Exporter, node: Node) -> Tensor:
    (data, *given), padding, shape = node.inputs, node.attributes_as(Pad), node.output.shape
    margins = [
        (b, total - n - b) for b, total, n in zip(padding.before, shape, data.shape, strict=True)
    ]
    return padded(out, data, margins, given[0] if given else padding.value)


def _concatenation(out: Exporter, node: Node) -> Tensor:
    parts = [out.converted(part, node.output) for part in node.inputs if part.size]
    return out.op(
        "CONCATENATION",
        parts,
        node.output,
        None,
        "Concatenation",
        axis=node.attributes_as(Axis).axis,
    )


def _gather(out: Exporter, node: Node) -> Tensor:
    options = node.attributes_as(Gather)
    return out.op(
        "GATHER",
        node.inputs,
        node.inputs[0],
        node.output.shape,
        "Gather",
        axis=options.axis,
        batchDims=options.batch_axes,
    )


def _space_to_depth(out: Exporter, node: Node) -> Tensor:
    """As a transpose, which takes more types than LiteRT's operator of this name."""
    data, size = node.inputs[0], node.attributes_as(Blocks).size[0]
    batch, height, width, _ = node.output.shape
    rows = out.reshape(data, (batch * height, size, width, size * data.shape[3]))
    return out.transpose(rows, (0, 2, 1, 3))


def _batch_to_space(out: Exporter, node: Node) -> Tensor:
    data, blocks, shape = node.inputs[0], node.attributes_as(Blocks), node.output.shape
    count = len(blocks.size)
    if (len(shape), count) not in ((3, 1), (4, 2)):  # All that LiteRT's operator takes.
        space, rest = data.shape[1 : count + 1], math.prod(shape[count + 1 :])
        split = out.reshape(data, (*blocks.size, shape[0], *space, rest))
        pairs = (axis for each in range(count) for axis in (count + 1 + each, each))
        woven = out.transpose(split, (count, *pairs, 2 * count + 1))
        whole = out.reshape(woven, (shape[0], *np.multiply(space, blocks.size).tolist(), rest))
        kept = Slice((0, *blocks.before, 0), (1,) * (count + 2), (*shape[: count + 1], rest))
        return sliced(out, whole, kept)
    crops = [
        (before, data.shape[axis] * size - before - shape[axis])
        for axis, (size, before) in enumerate(zip(blocks.size, blocks.before, strict=True), start=1)
    ]
    return out.op(node.op, [data, ints(blocks.size), ints(crops)], data, shape)


def _resize_bilinear(out: Exporter, node: Node) -> Tensor:
    data, options, shape = node.inputs[0], node.attributes_as(Resize), node.output.shape
    return out.op(
        node.op,
        [data, ints(shape[1:3])],
        data,
        shape,
        "ResizeBilinear",
        alignCorners=options.align_corners,
        halfPixelCenters=options.half_pixel_centers,
    )


TRANSLATORS: dict[str, Translator] = {
    "RESHAPE": lambda out, node: node.inputs[0],
    "TRANSPOSE": _transpose,
    "SLICE": _slice,
    "TILE": lambda out, node: tiled(out, node.inputs[0], node.output.shape),
    "PAD": _pad,
    "CONCATENATION": _concatenation,
    "GATHER": _gather,
    "GATHER_ND": lambda out, node: out.op(node.op, node.inputs, node.inputs[0], node.output.shape),
    "SPACE_TO_DEPTH": _space_to_depth,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "RESIZE_BILINEAR": _resize_bilinear,
}
