"""Depthwise convolution: a thread computes a vector of channels for a run of columns.

The filter's own layout is already the order in which threads read it. Bytes are multiplied where
they lie in their word, by 16-bit weights, with the input's zero point folded into the bias.
"""

import math

from nndriver.graph.ir import Node
from nndriver.operators.attributes import Window
from nndriver_opencl.kernels.arithmetic import finisher, steps, sum_type
from nndriver_opencl.kernels.packing import DepthwisePacking, bias_with_input_zero
from nndriver_opencl.kernels.syntax import (
    ceil_div,
    coordinates,
    from_raw,
    raw_type,
    repeated_byte,
    value_type,
    vector,
    widest,
)
from nndriver_opencl.kernels.writer import Kernel, KernelWriter
from nndriver_opencl.targets.hardware import Hardware

COLUMN_COUNTS = (4, 2, 1)


def default_columns(node: Node, hardware: Hardware) -> int:
    """The longest run that still leaves every compute unit enough threads."""
    vectors = node.output.size // widest(node.output.shape[3])
    enough = hardware.compute_units * (1024 if hardware.is_gpu else 64)
    fitting = (n for n in COLUMN_COUNTS if n <= node.output.shape[2] and vectors // n >= enough)
    return next(fitting, 1)


def tile_function(writer: KernelWriter, node: Node, width: int, columns: int) -> str:
    """A function of (image, row, column, channel, results) that fills `columns` results."""
    source, weights, bias = node.inputs
    multiplier, kind = weights.shape[3] // source.shape[3], value_type(node.output, width)
    stored = writer.stored(source) if multiplier == 1 else None
    bytewise = (
        stored is not None
        and (stored.dtype.itemsize, width) == (1, 4)
        and weights.data is not None
        and bias.data is not None
    )
    if bytewise:
        folded = bias_with_input_zero(bias, source.zero_point, weights, axis=3)
        bias = writer.constant(node, "bias", folded.copy)
        packing = DepthwisePacking(weights.shape[3], 4 * weights.size, weights.zero_point)
        weights = writer.packed(node.inputs[1], packing)
    if stored is not None:
        raw = "int" if bytewise else raw_type(stored, width)
        zero = repeated_byte(source.zero_point) if bytewise else str(source.zero_point)
        loading = {"stored": raw, "padding": f"({raw})({zero})"}
        element = from_raw(stored, width, "raw")
    else:
        loading = {"stored": ""}
        indexes = (f"pixel + (channel + {each}) / {multiplier}" for each in range(width))
        element = (
            writer.read(source, width, "pixel + channel")
            if multiplier == 1
            else vector(value_type(source), [writer.read(source, 1, each) for each in indexes])
        )
    window = node.attributes_as(Window)
    # Offsets from the run's first input column: each is loaded once, for all the taps that meet it.
    taps_by_offset: dict[int, list[tuple[int, int]]] = {}
    for column in range(columns):
        for tap in range(window.size[1]):
            offset = column * window.stride[1] + tap * window.dilation[1]
            taps_by_offset.setdefault(offset, []).append((column, tap))
    body = writer.render(
        "depthwise_tile",
        kind=kind,
        sum_type=sum_type(node, width),
        columns=columns,
        window=window,
        source=source,
        bytewise=bytewise,
        channels=node.output.shape[3],
        taps_by_offset=taps_by_offset,
        element=steps(source, element),
        weight=steps(weights, writer.read(weights, width, "tap_start + channel")),
        finish=finisher(writer, node, width, bias),
        **loading,
    )
    parameters = f"uint image, uint row, uint column, uint channel, {kind}* results"
    return writer.function("depthwise_tile", "void", parameters, body)


def emit(writer: KernelWriter, node: Node, width: int) -> str | None:
    if node.output.shape[3] % width:
        return None
    tile = tile_function(writer, node, width, columns=1)
    return (
        f"{value_type(node.output, width)} value;\n"
        f"{tile}(TENSORS, {', '.join(coordinates('i', node.output.shape))}, &value);\n"
        "return value;"
    )


def depthwise_kernel(writer: KernelWriter, node: Node) -> Kernel:
    images, rows, row_length, channels = node.output.shape
    columns = default_columns(node, writer.hardware)
    width = widest(channels)
    grid = (images, rows, ceil_div(row_length, columns), channels // width)
    return writer.finish_items(
        "depthwise",
        math.prod(grid),
        position=coordinates("item", grid),
        shape=node.output.shape,
        columns=columns,
        width=width,
        kind=value_type(node.output, width),
        tile=tile_function(writer, node, width, columns),
    )
