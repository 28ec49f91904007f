"""Convolutions and fully connected layers, as one tiled matrix product with no im2col copy.

Quantized operands become signed bytes, four to a word. With a' and w' those bytes and za and zw
their zero points, the sum is Σa'w' - zw Σa' - za Σ(w' - zw), and the last term joins the bias.
"""

import math

import numpy as np

from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.model.types import Array
from nndriver.operators.attributes import Window
from nndriver_opencl.codegen.arithmetic import finisher, sum_type
from nndriver_opencl.codegen.syntax import ceil_div, coordinates, value_type, widest
from nndriver_opencl.codegen.tiling import Product, Tiling, default_tiling
from nndriver_opencl.codegen.writer import Kernel, KernelWriter

PRODUCTS = ("CONV_2D", "FULLY_CONNECTED", "MATMUL")


def depth_of(node: Node) -> int:
    return math.prod(node.inputs[1].shape[2 if node.op == "MATMUL" else 1 :])


def _is_bytewise(node: Node) -> bool:
    return node.output.dtype.itemsize == 1


def _quad_type(node: Node) -> str:
    return "int" if _is_bytewise(node) else value_type(node.output, 4)


def _sign_offset(tensor: Tensor) -> int:
    return 128 if tensor.dtype == np.uint8 else 0


def _signed_zero(tensor: Tensor) -> int:
    return tensor.zero_point - _sign_offset(tensor)


def product_of(writer: KernelWriter, node: Node) -> Product:
    channels = node.output.shape[-1]
    loads = 4 // widest(node.inputs[1].shape[-1])
    for fused in writer.group.nodes:
        if fused.op == "DEPTHWISE_CONV_2D":
            loads *= 2 * math.prod(fused.attributes_as(Window).size)
    batches = node.output.shape[0] if node.op == "MATMUL" else 1
    return Product(
        node.output.size // channels // batches,
        ceil_div(depth_of(node), 4),
        ceil_div(channels, 4),
        _is_bytewise(node),
        loads,
        batches,
        32 if sum_type(node, 1) == "long" else 16,
    )


def convolution_kernel(writer: KernelWriter, node: Node, tiling: Tiling | None = None) -> Kernel:
    shape = product_of(writer, node)
    tiling = tiling or default_tiling(shape, writer.hardware)
    chunk = tiling.chunk_quads(shape, writer.hardware)
    source, weights, bias = node.inputs
    is_packed = weights.data is not None and node.op != "MATMUL"
    values: dict[str, object] = {"packed": None, "input_zero": 0}
    if is_packed:
        padded_quads = ceil_div(shape.depth_quads, chunk) * chunk
        packed = writer.constant(node, "weights", lambda: _packed(node, tiling, padded_quads))
        values |= {"packed": writer.pointer(packed), "padded_quads": padded_quads}
    if shape.bytewise and is_packed and bias.data is not None:
        bias = writer.constant(node, "bias", lambda: _bias_with_input_zero(node))
    elif shape.bytewise:
        values["input_zero"] = _signed_zero(source)

    row_length = chunk | 1  # Odd, so that the rows of different threads fall in different banks.
    local_arrays = {"rows": (_quad_type(node), tiling.pixels * row_length)}
    if tiling.partial_sums:
        local_arrays["partial_sums"] = (sum_type(node, 4), tiling.partial_sums)
    channels = node.output.shape[-1]
    return writer.finish(
        "convolution",
        tiling.groups(shape),
        tiling.threads,
        local_arrays,
        shape=shape,
        tiling=tiling,
        chunk=chunk,
        row_length=row_length,
        depth=depth_of(node),
        channels=channels,
        sum_type=sum_type(node, 4),
        quad_type=_quad_type(node),
        weight_zero=_signed_zero(weights),
        gather=_gatherer(writer, node),
        gather_weights=None if is_packed else _weight_gatherer(writer, node),
        store=_storer(writer, node, bias),
        **values,
    )


def _gatherer(writer: KernelWriter, node: Node) -> str:
    """A function of (pixel, quad) that gives that part of the left matrix."""
    source, window = node.inputs[0], node.attributes
    values: dict[str, object] = {"window": None}
    if isinstance(window, Window) and (
        window != Window((1, 1)) or source.shape[:3] != node.output.shape[:3]
    ):
        position = coordinates("pixel", node.output.shape[:3])
        values = {"window": window, "position": position}
    return _quad_function(writer, node, source, "pixel", **values)


def _weight_gatherer(writer: KernelWriter, node: Node) -> str:
    """A function of (channel, quad), for weights that arrive at run time and so are not packed."""
    return _quad_function(writer, node, node.inputs[1], "channel", window=None)


def _quad_function(
    writer: KernelWriter, node: Node, source: Tensor, row: str, **values: object
) -> str:
    width = widest(node.inputs[1].shape[-1])
    body = writer.render(
        "gather",
        source=source,
        row=row,
        depth=depth_of(node),
        width=width,
        scalar=value_type(source),
        bytewise=_is_bytewise(node),
        sign_offset=_sign_offset(source),
        **values,
    )
    return writer.function("gather", _quad_type(node), f"uint {row}, uint quad", body, large=True)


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


def _packed(node: Node, tiling: Tiling, depth_quads: int) -> Array:
    """In the order of reading, and padded with zeros to whole tiles."""
    weights, bytewise = node.inputs[1], _is_bytewise(node)
    assert weights.data is not None
    matrix = weights.data.reshape(weights.shape[0], -1)
    if bytewise:
        matrix = matrix.astype(np.int16) - _sign_offset(weights)
    block = 4 * tiling.channel_threads
    blocks = ceil_div(len(matrix), block)
    padded = np.zeros(
        (blocks * block, 4 * depth_quads),
        np.int8 if bytewise else np.float32 if weights.is_float else np.int32,
    )
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    tiles = padded.reshape(blocks, block, depth_quads, 4)
    # Bytes: [block, quad, channel, step], for dot products. Others: [block, quad, step, channel].
    return np.ascontiguousarray(tiles.transpose((0, 2, 1, 3) if bytewise else (0, 2, 3, 1)))


def _bias_with_input_zero(node: Node) -> Array:
    source, weights, bias = node.inputs
    assert weights.data is not None
    totals = weights.data.reshape(weights.shape[0], -1).sum(axis=1, dtype=np.int64)
    folded = -_signed_zero(source) * (totals - depth_of(node) * weights.zero_point)
    return np.asarray(folded if bias is OMITTED else folded + bias.data).astype(np.int32)
