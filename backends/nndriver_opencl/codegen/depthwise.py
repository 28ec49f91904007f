"""Depthwise convolution: a thread computes a vector of channels for a run of columns.

The filter's own layout is already the order in which threads read it.
"""

from nndriver.graph.ir import Node
from nndriver.operators.attributes import Window
from nndriver_opencl.codegen.arithmetic import finisher, steps, sum_type
from nndriver_opencl.codegen.syntax import ceil_div, coordinates, value_type, vector, widest
from nndriver_opencl.codegen.writer import Kernel, KernelWriter
from nndriver_opencl.hardware import Hardware

COLUMN_COUNTS = (4, 2, 1)


def default_columns(node: Node, hardware: Hardware) -> int:
    """The longest run that still leaves every compute unit enough threads."""
    vectors = node.output.size // widest(node.output.shape[3])
    enough = hardware.compute_units * (1024 if hardware.is_gpu else 64)
    fitting = (n for n in COLUMN_COUNTS if n <= node.output.shape[2] and vectors // n >= enough)
    return next(fitting, 1)


def _tile_function(writer: KernelWriter, node: Node, width: int, columns: int) -> str:
    """A function of (image, row, column, channel, results) that fills `columns` results."""
    source, weights, bias = node.inputs
    multiplier, kind = weights.shape[3] // source.shape[3], value_type(node.output, width)
    if multiplier == 1:
        element = writer.read(source, width, "pixel + channel")
    else:
        indexes = (f"pixel + (channel + {each}) / {multiplier}" for each in range(width))
        element = vector(value_type(source), [writer.read(source, 1, each) for each in indexes])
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
        image_shape=source.shape,
        channels=weights.shape[3],
        taps_by_offset=taps_by_offset,
        element=steps(source, element),
        weight=steps(weights, writer.read(weights, width, "tap_start + channel")),
        finish=finisher(writer, node, width, bias),
    )
    parameters = f"uint image, uint row, uint column, uint channel, {kind}* results"
    return writer.function("depthwise_tile", "void", parameters, body)


def emit(writer: KernelWriter, node: Node, width: int) -> str | None:
    if node.output.shape[3] % width:
        return None
    tile = _tile_function(writer, node, width, columns=1)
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
    items, size = images * rows * grid[2] * grid[3], writer.hardware.group_size
    return writer.finish(
        "depthwise",
        ceil_div(items, size),
        size,
        items=items,
        position=coordinates("item", grid),
        shape=node.output.shape,
        columns=columns,
        width=width,
        kind=value_type(node.output, width),
        tile=_tile_function(writer, node, width, columns),
    )
