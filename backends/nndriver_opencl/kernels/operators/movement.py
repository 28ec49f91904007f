"""Operators that move elements, as maps from an output index to an input index."""

import math

import numpy as np

from nndriver.backend.contract import INDEX_OUT_OF_RANGE
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.quantized import CONCATENATION_GUARD_BITS
from nndriver.operators.attributes import Axis, Blocks, Gather, Pad, Slice, Transpose
from nndriver_opencl.kernels.arithmetic import requantized
from nndriver_opencl.kernels.syntax import (
    coordinates,
    flat_index,
    lane,
    literal,
    strides_of,
    value_type,
    vector,
    widest,
)
from nndriver_opencl.kernels.writer import Emitter, KernelWriter


def _reshape(writer: KernelWriter, node: Node, width: int) -> str:
    return f"return {writer.read(node.inputs[0], width, 'i')};"


def _transpose(writer: KernelWriter, node: Node, width: int) -> str:
    source = node.inputs[0]
    strides = [strides_of(source.shape)[axis] for axis in node.attributes_as(Transpose).permutation]
    return f"return {writer.read_strided(source, width, node.output.shape, strides)};"


def _slice(writer: KernelWriter, node: Node, width: int) -> str:
    source, taken = node.inputs[0], node.attributes_as(Slice)
    strides = strides_of(source.shape)
    start = sum(first * stride for first, stride in zip(taken.start, strides, strict=True))
    steps = [step * stride for step, stride in zip(taken.step, strides, strict=True)]
    # As data, so that the steps of an unrolled sequence share one program.
    held = writer.constant(node, "start", lambda: np.array([start], np.uint32)) if start else None
    return f"return {writer.read_strided(source, width, taken.count, steps, start, held)};"


def _tile(writer: KernelWriter, node: Node, width: int) -> str:
    source, shape, strides = node.inputs[0], [], []
    for extent, whole, stride in zip(
        source.shape, node.output.shape, strides_of(source.shape), strict=True
    ):
        shape += [whole // extent, extent]
        strides += [0, stride]
    return f"return {writer.read_strided(source, width, shape, strides)};"


def checked_index(
    writer: KernelWriter, node: Node, indexes: Tensor, name: str, position: str, extent: int
) -> str:
    """Declares `name` as an element of the node's indexes. A bad one fails the run, and reads 0."""
    value = writer.read(indexes, 1, position)
    if indexes.data is not None and np.all((indexes.data >= 0) & (indexes.data < extent)):
        return f"const uint {name} = {value};"
    return (
        f"const ulong given_{name} = {value};\n"
        f"if (given_{name} >= {extent}) {writer.fault(node, INDEX_OUT_OF_RANGE)};\n"
        f"const uint {name} = given_{name} < {extent} ? given_{name} : 0;"
    )


def _gather(writer: KernelWriter, node: Node, width: int) -> str | None:
    (source, indexes), options = node.inputs, node.attributes_as(Gather)
    batches = math.prod(source.shape[: options.batch_axes])
    outer = math.prod(source.shape[options.batch_axes : options.axis])
    extent, inner = source.shape[options.axis], math.prod(source.shape[options.axis + 1 :])
    if inner % width:
        return None
    count = indexes.size // batches
    batch, row, number, rest = coordinates("i", (batches, outer, count, inner))
    declaration = checked_index(
        writer, node, indexes, "at", flat_index([batch, number], (batches, count)), extent
    )
    index = flat_index([batch, row, "at", rest], (batches, outer, extent, inner))
    return f"{declaration}\nreturn {writer.read(source, width, index)};"


def _gather_nd(writer: KernelWriter, node: Node, width: int) -> str | None:
    source, depth = node.inputs[0], node.inputs[1].shape[-1]
    inner = math.prod(source.shape[depth:])
    if inner % width:
        return None
    number, rest = coordinates("i", (node.output.size // inner, inner))
    lines = [
        checked_index(
            writer,
            node,
            node.inputs[1],
            f"at{axis}",
            f"{number} * {depth} + {axis}",
            source.shape[axis],
        )
        for axis in range(depth)
    ]
    index = flat_index(
        [*(f"at{axis}" for axis in range(depth)), rest], (*source.shape[:depth], inner)
    )
    return "\n".join([*lines, f"return {writer.read(source, width, index)};"])


def _space_to_depth(writer: KernelWriter, node: Node, width: int) -> str:
    source, (rows, columns) = node.inputs[0], node.attributes_as(Blocks).size
    image, row, column, channel = strides_of(source.shape)
    shape = (*node.output.shape[:3], rows, columns, source.shape[3])
    strides = (image, row * rows, column * columns, row, column, channel)
    return f"return {writer.read_strided(source, width, shape, strides)};"


def _batch_to_space(writer: KernelWriter, node: Node, width: int) -> str | None:
    source, shape, blocks = node.inputs[0], node.output.shape, node.attributes_as(Blocks)
    spatial = len(blocks.size)
    inner = math.prod(shape[1 + spatial :])
    if inner % width:
        return None
    batch, *space, rest = coordinates("i", (*shape[: 1 + spatial], inner))
    uncropped = [f"({each} + {crop}u)" for each, crop in zip(space, blocks.before, strict=True)]
    pairs = list(zip(uncropped, blocks.size, strict=True))
    position = [
        *(f"({each} % {size}u)" for each, size in pairs),
        batch,
        *(f"({each} / {size}u)" for each, size in pairs),
        rest,
    ]
    index = flat_index(position, (*blocks.size, shape[0], *source.shape[1 : 1 + spatial], inner))
    return f"return {writer.read(source, width, index)};"


def _pad(writer: KernelWriter, node: Node, width: int) -> str | None:
    source, output, attributes = node.inputs[0], node.output, node.attributes_as(Pad)
    # The axes after the last padded one join it, so that vectors can span them.
    last = max((a for a, n in enumerate(source.shape) if n != output.shape[a]), default=None)
    if last is None:
        return _reshape(writer, node, width)
    inner = math.prod(source.shape[last + 1 :])
    small, large, before = (
        (*values[:last], values[last] * inner)
        for values in (source.shape, output.shape, attributes.before)
    )
    if widest(small[-1], large[-1], before[-1]) < width:
        return None
    if len(node.inputs) > 1:
        fill = writer.read(node.inputs[1], 1, "0")
    else:
        fill = literal(output, output.zero_point if attributes.value is None else attributes.value)
    position = [f"({at} - {n}u)" for at, n in zip(coordinates("i", large), before, strict=True)]
    inside = " && ".join(f"{position[a]} < {n}u" for a, n in enumerate(small) if n != large[a])
    return (
        f"if ({inside}) return {writer.read(source, width, flat_index(position, small))};\n"
        f"return ({value_type(output, width)})({fill});"
    )


def _concatenation(writer: KernelWriter, node: Node, width: int) -> str | None:
    output, axis = node.output, node.attributes_as(Axis).axis
    runs = [math.prod(part.shape[axis:]) for part in node.inputs]
    if widest(*runs) < width:
        return None
    row, column = coordinates("i", (math.prod(output.shape[:axis]), sum(runs)))
    lines = [f"const uint row = {row}, column = {column};"]
    if writer.is_latency_bound and len(runs) == 2 and output.quantization is None:
        (first, second), kind = node.inputs, value_type(output, width)
        early = f"row * {runs[0]}u + min(column, {runs[0] - width}u)"
        late = f"row * {runs[1]}u + max(column, {runs[0]}u) - {runs[0]}u"
        lines += [
            f"const {kind} first = {writer.read(first, width, early)};",
            f"const {kind} second = {writer.read(second, width, late)};",
            f"return column < {runs[0]}u ? first : second;",
        ]
        return "\n".join(lines)
    start = 0
    for part, run in zip(node.inputs, runs, strict=True):
        value = writer.read(part, width, f"row * {run}u + column - {start}u")
        lanes = [
            requantized(part, output, lane("part", width, each), CONCATENATION_GUARD_BITS)
            for each in range(width)
        ]
        start += run
        lines += [
            f"if (column < {start}u) {{" if start < sum(runs) else "{",
            f"    const {value_type(part, width)} part = {value};",
            f"    return {vector(value_type(output), lanes)};",
            "}",
        ]
    return "\n".join(lines)


EMITTERS: dict[str, Emitter] = {
    "RESHAPE": _reshape,
    "TRANSPOSE": _transpose,
    "SPACE_TO_DEPTH": _space_to_depth,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "PAD": _pad,
    "SLICE": _slice,
    "TILE": _tile,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "CONCATENATION": _concatenation,
}
