"""Operators that move elements, as maps from an output index to an input index."""

import math

from nndriver.graph.ir import Node
from nndriver.operators.attributes import Axis, Blocks, Pad, Transpose
from nndriver_opencl.codegen.arithmetic import requantized
from nndriver_opencl.codegen.syntax import (
    coordinates,
    flat_index,
    lane,
    literal,
    strides_of,
    value_type,
    vector,
    widest,
)
from nndriver_opencl.codegen.writer import Emitter, KernelWriter


def _reshape(writer: KernelWriter, node: Node, width: int) -> str:
    return f"return {writer.read(node.inputs[0], width, 'i')};"


def _transpose(writer: KernelWriter, node: Node, width: int) -> str:
    source = node.inputs[0]
    strides = [strides_of(source.shape)[axis] for axis in node.attributes_as(Transpose).permutation]
    return f"return {writer.read_strided(source, width, node.output.shape, strides)};"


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
    start = 0
    for part, run in zip(node.inputs, runs, strict=True):
        value = writer.read(part, width, f"row * {run}u + column - {start}u")
        lanes = [requantized(part, output, lane("part", width, each)) for each in range(width)]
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
    "CONCATENATION": _concatenation,
}
