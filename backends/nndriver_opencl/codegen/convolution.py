"""Convolutions and fully connected layers, as one tiled matrix product with no im2col copy.

Quantized operands become signed bytes, four to a word. With a' and w' those bytes and za and zw
their zero points, the sum is Σa'w' - zw Σa' - za Σ(w' - zw), and the last term joins the bias.
"""

import math
from dataclasses import replace

import numpy as np

from nndriver.graph.ir import Node, Tensor
from nndriver.operators.attributes import Window
from nndriver_opencl.codegen.arithmetic import finisher, sum_type
from nndriver_opencl.codegen.packing import (
    bias_with_input_zero,
    packed_weights,
    sign_offset,
    signed_zero,
)
from nndriver_opencl.codegen.syntax import (
    ceil_div,
    coordinates,
    repeated_byte,
    value_type,
    vector_of,
    widest,
)
from nndriver_opencl.codegen.tiling import Layout, Operands, Product
from nndriver_opencl.codegen.writer import Kernel, KernelWriter

PRODUCTS = ("CONV_2D", "FULLY_CONNECTED", "MATMUL")


def depth_of(node: Node) -> int:
    return math.prod(node.inputs[1].shape[2 if node.op == "MATMUL" else 1 :])


def product_of(writer: KernelWriter, node: Node) -> Product:
    source, weights = node.inputs[:2]
    channels = node.output.shape[-1]
    loads = 4 // widest(weights.shape[-1])
    for fused in writer.group.nodes:
        if fused.op == "DEPTHWISE_CONV_2D":
            loads *= 2 * math.prod(fused.attributes_as(Window).size)
    batches = node.output.shape[0] if node.op == "MATMUL" else 1
    packed = weights.data is not None and node.op != "MATMUL"
    if node.output.dtype.itemsize == 1:  # Packing moves the input's zero point into the bias.
        packed = packed and node.inputs[2].data is not None
    if not node.output.is_float:
        operands = Operands.BYTE if node.output.dtype.itemsize == 1 else Operands.WIDE
    elif packed and (writer.target.half or source.dtype == weights.dtype == np.float16):
        operands = Operands.HALF
    else:
        operands = Operands.FLOAT
    stored, stored_quads = writer.stored(source), 0
    element_bytes = {Operands.BYTE: 1, Operands.HALF: 2, Operands.FLOAT: 4}.get(operands)
    if stored is not None and stored.dtype.itemsize == element_bytes:
        stored_quads = math.gcd(weights.shape[-1], 16 // stored.dtype.itemsize) // 4
    return Product(
        node.output.size // channels // batches,
        ceil_div(depth_of(node), 4),
        ceil_div(channels, 4),
        operands,
        loads,
        stored_quads,
        packed,
        batches,
        writer.hardware.persistent,
    )


def convolution_kernel(writer: KernelWriter, node: Node) -> Kernel:
    shape = product_of(writer, node)
    layout = Layout(shape, writer.target.choose_tiling(shape, writer.hardware), writer.hardware)
    source, weights, bias = node.inputs
    input_zero = signed_zero(source) if shape.bytewise else 0
    if shape.bytewise and shape.packed:
        folded = bias_with_input_zero(bias, input_zero, weights, axis=0)
        bias, input_zero = writer.constant(node, "bias", folded.copy), 0
    if shape.packed:
        packed = writer.constant(node, "weights", lambda: packed_weights(weights, layout))
        weight_source = writer.pointer(packed)
    else:
        weight_source = _quad_function(writer, node, layout, weights, "channel", window=None)

    kernel = writer.finish(
        "convolution",
        layout.groups,
        layout.group_size,
        {"tile": ("long4", ceil_div(layout.local_bytes, 32))},
        shape=shape,
        tiling=layout.tiling,
        layout=layout,
        depth=depth_of(node),
        channels=node.output.shape[-1],
        sum_type=sum_type(node, 4),
        unit_type=_unit_type(node, layout),
        input_zero=input_zero,
        weight_zero=signed_zero(weights),
        flips_signs=bool(shape.stored_quads and sign_offset(source)),
        gather=_gatherer(writer, node, layout),
        weight_source=weight_source,
        store=_storer(writer, node, bias),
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
    if isinstance(window, Window) and (
        window != Window((1, 1)) or source.shape[:3] != node.output.shape[:3]
    ):
        values = {"window": window, "position": coordinates("pixel", node.output.shape[:3])}
    if not layout.shape.stored_quads:
        return _quad_function(writer, node, layout, source, "pixel", **values)
    kind = _unit_type(node, layout)
    widens = layout.shape.operands is Operands.HALF and not layout.tiling.tensor_cores
    body = writer.render(
        "gather_stored",
        source=source,
        depth=depth_of(node),
        width=4 * layout.unit_quads,
        kind="int2" if widens else kind,
        widens=widens,
        padding=repeated_byte(source.zero_point),
        past_the_end=repeated_byte(sign_offset(source)),
        **values,
    )
    return writer.function("gather", kind, "uint pixel, uint unit", body)


def _quad_function(
    writer: KernelWriter, node: Node, layout: Layout, source: Tensor, row: str, **values: object
) -> str:
    """For a matrix that is computed as it is read, or lies too unevenly for plain loads."""
    body = writer.render(
        "gather",
        source=source,
        row=row,
        depth=depth_of(node),
        width=widest(node.inputs[1].shape[-1]),
        scalar=value_type(source),
        bytewise=layout.shape.bytewise,
        tensor_cores=layout.tiling.tensor_cores,
        sign_offset=sign_offset(source),
        **values,
    )
    parameters = f"uint {row}, uint quad"
    return writer.function("gather", _unit_type(node, layout), parameters, body, large=True)


def _storer(writer: KernelWriter, node: Node, bias: Tensor) -> str:
    """A function of (pixel, channel, sums) that finishes and stores a quad of channels."""
    channels = node.output.shape[-1]
    width = widest(channels)
    body = writer.render(
        "store_quad",
        channels=channels,
        width=width,
        kind=value_type(node.output, width),
        finish=finisher(writer, node, width, bias),
    )
    return writer.function(
        "store", "void", f"uint pixel, uint channel, {sum_type(node, 4)} sums", body, large=True
    )
