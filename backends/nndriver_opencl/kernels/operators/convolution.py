"""Convolutions and fully connected layers, as one tiled matrix product with no im2col copy.

Quantized operands become signed bytes, four to a word. With a' and w' those bytes and za and zw
their zero points, the sum is Σa'w' - zw Σa' - za Σ(w' - zw), and the last term joins the bias.
"""

import math
from dataclasses import replace

import numpy as np

from nndriver.graph.ir import Node, Tensor
from nndriver.operators.attributes import NarrowWeights, Window
from nndriver_opencl.kernels.arithmetic import finisher, sum_type
from nndriver_opencl.kernels.operators import narrow
from nndriver_opencl.kernels.operators.depthwise import tile_function
from nndriver_opencl.kernels.packing import (
    MatrixPacking,
    bias_with_input_zero,
    sign_offset,
    signed_zero,
)
from nndriver_opencl.kernels.syntax import (
    ceil_div,
    coordinates,
    repeated_byte,
    value_type,
    vector_of,
    widest,
)
from nndriver_opencl.kernels.tiling.layouts import Layout, Operands, Product
from nndriver_opencl.kernels.writer import Kernel, KernelWriter

PRODUCTS = ("CONV_2D", "FULLY_CONNECTED", "MATMUL", narrow.PRODUCT)


def _run_of(node: Node) -> int:
    """How many neighbouring terms of a sum are neighbours in the input."""
    options = node.attributes
    return options.depth if isinstance(options, NarrowWeights) else node.inputs[1].shape[-1]


def depth_of(node: Node) -> int:
    if node.op == narrow.PRODUCT:
        return _run_of(node)
    return math.prod(node.inputs[1].shape[2 if node.op == "MATMUL" else 1 :])


def _fused_depthwise(writer: KernelWriter) -> Node | None:
    return next((node for node in writer.group.nodes if node.op == "DEPTHWISE_CONV_2D"), None)


def _is_pointwise(node: Node) -> bool:
    """Whether the left matrix is simply the input."""
    return not isinstance(node.attributes, Window) or (
        node.attributes == Window((1, 1)) and node.inputs[0].shape[:3] == node.output.shape[:3]
    )


def product_of(writer: KernelWriter, node: Node) -> Product:
    source, weights = node.inputs[:2]
    channels = node.output.shape[-1]
    loads, longest_run = 4 // widest(_run_of(node)), 0
    if fused := _fused_depthwise(writer):
        loads *= 2 * math.prod(fused.attributes_as(Window).size)
        if fused.output.shape == source.shape and source.shape[3] % 4 == 0 and _is_pointwise(node):
            longest_run = widest(source.shape[2])
    batches = node.output.shape[0] if node.op == "MATMUL" else 1
    packed = weights.data is not None and node.op != "MATMUL"
    if node.output.dtype.itemsize == 1:  # Packing moves the input's zero point into the bias.
        packed = packed and node.inputs[2].data is not None
    if not node.output.is_float:
        operands = Operands.BYTE if node.output.dtype.itemsize == 1 else Operands.WIDE
    elif narrow.splits_its_input(node, writer.target):
        operands = Operands.SPLIT
    elif packed and (writer.target.half or source.dtype == weights.dtype == np.float16):
        operands = Operands.HALF
    else:
        operands = Operands.FLOAT
    stored, stored_quads = writer.stored(source), 0
    element_bytes = {Operands.BYTE: 1, Operands.HALF: 2, Operands.FLOAT: 4}.get(operands)
    if stored is not None and stored.dtype.itemsize == element_bytes:
        stored_quads = math.gcd(_run_of(node), 16 // stored.dtype.itemsize) // 4
    copies = 2 if operands is Operands.SPLIT else 1
    if stored is not None and operands is Operands.SPLIT:
        stored_quads = copies
    return Product(
        node.output.size // channels // batches,
        copies * ceil_div(depth_of(node), 4),
        ceil_div(channels, 4),
        operands,
        loads,
        stored_quads,
        packed,
        batches,
        writer.hardware.persistent,
        longest_run,
        writer.target.siblings,
    )


def convolution_kernel(writer: KernelWriter, node: Node) -> Kernel:
    shape = product_of(writer, node)
    layout = Layout(shape, writer.target.choose_tiling(shape, writer.hardware), writer.hardware)
    source, weights, *_, bias = node.inputs
    input_zero = signed_zero(source) if shape.bytewise else 0
    if shape.bytewise and shape.packed:
        folded = bias_with_input_zero(bias, input_zero, weights, axis=0)
        bias, input_zero = writer.constant(node, "bias", folded.copy), 0
    matrix, packing, weight_source, scales = None, None, None, None
    if node.op == narrow.PRODUCT:
        matrix = narrow.NarrowMatrix(writer, node)
        scales = matrix.scales if matrix.blocks == 1 else None
    elif shape.packed:
        packing = MatrixPacking.of(weights, layout)
        weight_source = writer.pointer(writer.packed(weights, packing))
    else:
        weight_source = _quad_function(writer, node, layout, weights, "channel", window=None)

    local_arrays = {"tile": ("long4", ceil_div(layout.local_bytes, 32))}
    if shape.operands is Operands.SPLIT:
        local_arrays["exponents"] = ("int", layout.tiling.pixels)
    kernel = writer.finish(
        "convolution",
        layout.groups,
        layout.group_size,
        local_arrays,
        shape=shape,
        tiling=layout.tiling,
        layout=layout,
        depth=depth_of(node),
        channels=node.output.shape[-1],
        sum_type=sum_type(node, 4),
        unit_type=_unit_type(node, layout),
        input_zero=input_zero,
        weight_zero=0 if matrix else signed_zero(weights),
        flips_signs=bool(shape.stored_quads and sign_offset(source)),
        gather=(_depthwise_gatherer if shape.longest_run else _gatherer)(writer, node, layout),
        weight_source=weight_source,
        packing=packing,
        narrow=matrix,
        split=narrow.splitter(writer) if shape.operands is Operands.SPLIT else None,
        output_type=value_type(writer.group.output, 4),
        **_finisher_and_storer(writer, node, bias, scales),
    )
    return replace(kernel, layout=layout)


def _unit_type(node: Node, layout: Layout) -> str:
    if layout.tiling.tensor_cores or layout.shape.bytewise:
        return vector_of("int", layout.unit_quads * layout.quad_bytes // 4)
    return value_type(node.output, 4)


def _gatherer(writer: KernelWriter, node: Node, layout: Layout) -> str:
    """A function of (pixel, unit) that gives that part of the left matrix."""
    source, window = node.inputs[0], node.attributes
    values: dict[str, object] = {"window": None}
    if not _is_pointwise(node):
        values = {"window": window, "position": coordinates("pixel", node.output.shape[:3])}
    if not layout.shape.stored_quads:
        return _quad_function(writer, node, layout, source, "pixel", **values)
    kind = _unit_type(node, layout)
    widens = layout.shape.operands is Operands.HALF and not layout.tiling.tensor_cores
    body = writer.render(
        "gather_stored",
        source=source,
        depth=depth_of(node),
        width=4 if layout.shape.operands is Operands.SPLIT else 4 * layout.unit_quads,
        kind="int2" if widens else kind,
        widens=widens,
        padding=repeated_byte(source.zero_point),
        past_the_end=repeated_byte(sign_offset(source)),
        **values,
    )
    return writer.function("gather", kind, "uint pixel, uint unit", body)


def _depthwise_gatherer(writer: KernelWriter, node: Node, layout: Layout) -> str:
    """A function of (pixel, quad, target) that fills that quad of a run of the tile's rows."""
    source, fused, unit = node.inputs[0], _fused_depthwise(writer), _unit_type(node, layout)
    assert fused is not None
    depth = source.shape[3]
    body = writer.render(
        "gather_depthwise",
        layout=layout,
        depth=depth,
        kind=value_type(fused.output, 4),
        value_type=value_type(source, 4),
        unit_type=unit,
        sign_offset=sign_offset(source),
        position=coordinates("pixel", source.shape[:3]),
        tile=tile_function(writer, fused, 4, layout.run),
        value=writer.read_after(fused, source, 4, f"(pixel + each) * {depth} + channel"),
    )
    parameters = f"uint pixel, uint quad, __local {unit}* target"
    return writer.function("gather", "void", parameters, body, large=True)


def _quad_function(
    writer: KernelWriter, node: Node, layout: Layout, source: Tensor, row: str, **values: object
) -> str:
    """For a matrix that is computed as it is read, or lies too unevenly for plain loads."""
    body = writer.render(
        "gather",
        source=source,
        row=row,
        depth=depth_of(node),
        width=widest(_run_of(node)),
        scalar=value_type(source),
        layout=layout,
        sign_offset=sign_offset(source),
        **values,
    )
    parameters = f"uint {row}, uint quad"
    return writer.function("gather", _unit_type(node, layout), parameters, body, large=True)


def _finisher_and_storer(
    writer: KernelWriter, node: Node, bias: Tensor, scales: Tensor | None
) -> dict[str, object]:
    """Functions of a pixel and a quad of channels. Apart, many can load before any stores."""
    channels, output = node.output.shape[-1], writer.group.output
    width, quad = widest(channels), value_type(output, 4)
    earlier = len(writer.arguments)
    finishing = writer.render(
        "finish_quad",
        channels=channels,
        width=width,
        kind=value_type(node.output, width),
        output_type=value_type(output, width),
        quad_type=quad,
        finish=finisher(writer, node, width, bias, scales),
    )
    reads = [each for each in writer.arguments[earlier:] if each.size in (channels, output.size)]
    storing = writer.render("store_quad", channels=channels, width=width)
    place, hardware = "uint pixel, uint channel", writer.hardware
    has_async_copies = hardware.has_ptx and hardware.has_tensor_cores
    return {
        "prefetched": reads if hardware.persistent and has_async_copies else [],
        "finish": writer.function(
            "finish", quad, f"{place}, {sum_type(node, 4)} sums", finishing, large=True
        ),
        "store": writer.function("store", "void", f"{place}, {quad} values", storing),
    }
