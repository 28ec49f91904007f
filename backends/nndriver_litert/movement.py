"""Nodes that move elements, as LiteRT operators."""

from dataclasses import replace

import numpy as np

from nndriver.graph.ir import Node, Tensor
from nndriver.operators.attributes import Axis, Blocks, Gather, Pad, Resize, Slice, Transpose
from nndriver_litert.exporter import Exporter, Translator, Unsupported, file_dtype, ints


def _of_rank(node: Node, limit: int) -> Tensor:
    """The first input. Above their limit, LiteRT's kernels may abort the process."""
    if len(node.inputs[0].shape) > limit:
        raise Unsupported(f"LiteRT's {node.op} takes a rank of at most {limit}")
    return node.inputs[0]


def _transpose(out: Exporter, node: Node) -> Tensor:
    return out.transpose(_of_rank(node, 6), node.attributes_as(Transpose).permutation)


def sliced(out: Exporter, data: Tensor, taken: Slice) -> Tensor:
    ends = [
        a + step * (n - 1) + (1 if step > 0 else -1)
        for a, step, n in zip(taken.start, taken.step, taken.count, strict=True)
    ]
    open_ends = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    inputs = [data, ints(taken.start), ints(ends), ints(taken.step)]
    return out.op("STRIDED_SLICE", inputs, data, taken.count, "StridedSlice", endMask=open_ends)


def _slice(out: Exporter, node: Node) -> Tensor:
    data = _of_rank(node, 5)
    return sliced(out, data, node.attributes_as(Slice)) if data.shape else data


def _tile(out: Exporter, node: Node) -> Tensor:
    data, shape = node.inputs[0], node.output.shape
    multiples = [whole // part for whole, part in zip(shape, data.shape, strict=True)]
    return out.op("TILE", [data, ints(multiples)], data, shape) if shape else data


def padded(
    out: Exporter, data: Tensor, margins: list[tuple[int, int]], value: float | None = None
) -> Tensor:
    shape = tuple(extent + sum(pair) for extent, pair in zip(data.shape, margins, strict=True))
    if shape == data.shape:
        return data
    if value is None:
        return out.op("PAD", [data, ints(margins)], data, shape)
    fill = replace(data, shape=(), data=np.array(value, file_dtype(data)))
    return out.op("PADV2", [data, ints(margins), fill], data, shape)


def _pad(out: Exporter, node: Node) -> Tensor:
    data, padding, shape = _of_rank(node, 5), node.attributes_as(Pad), node.output.shape
    margins = [
        (b, total - n - b) for b, total, n in zip(padding.before, shape, data.shape, strict=True)
    ]
    if len(node.inputs) == 1:
        return padded(out, data, margins, padding.value)
    return out.op("PADV2", [data, ints(margins), node.inputs[1]], data, shape)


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
    size = node.attributes_as(Blocks).size[0]
    return out.op(
        node.op, node.inputs, node.inputs[0], node.output.shape, "SpaceToDepth", blockSize=size
    )


def _batch_to_space(out: Exporter, node: Node) -> Tensor:
    data, blocks, shape = _of_rank(node, 4), node.attributes_as(Blocks), node.output.shape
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
    "TILE": _tile,
    "PAD": _pad,
    "CONCATENATION": _concatenation,
    "GATHER": _gather,
    "GATHER_ND": lambda out, node: out.op(node.op, node.inputs, node.inputs[0], node.output.shape),
    "SPACE_TO_DEPTH": _space_to_depth,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "RESIZE_BILINEAR": _resize_bilinear,
}
