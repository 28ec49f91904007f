"""Nodes with windows or weights, as LiteRT operators."""

from dataclasses import replace

import numpy as np

from nndriver.formats.tflite import schema
from nndriver.graph.builder import constant
from nndriver.graph.ir import OMITTED, Node, Quantization, Tensor
from nndriver.model.types import Shape
from nndriver.operators.attributes import Slice, Window
from nndriver_litert.exporter import Exporter, Translator, ints
from nndriver_litert.movement import padded, sliced

_MAX_PRODUCTS = 2**24


def _scheme(window: Window, image: Shape, result: Shape) -> int | None:
    """LiteRT's implicit padding that gives this geometry, if one does."""
    same = valid = True
    for axis in range(2):
        extent, stride, count = image[axis + 1], window.stride[axis], result[axis + 1]
        reach = (window.size[axis] - 1) * window.dilation[axis] + 1
        missing = max((count - 1) * stride + reach - extent, 0)
        same &= count == -(-extent // stride) and window.before[axis] == missing // 2
        valid &= count == (extent - reach) // stride + 1 and window.before[axis] == 0
    return schema.Padding.VALID if valid else schema.Padding.SAME if same else None


def _framed(
    out: Exporter, image: Tensor, node: Node, fill: float | None = None
) -> tuple[Tensor, int]:
    """The image and a padding scheme. Where no scheme fits, the image is padded explicitly."""
    window, result = node.attributes_as(Window), node.output.shape
    scheme = _scheme(window, image.shape, result)
    if scheme is not None:
        return image, scheme
    needed = [
        (result[axis + 1] - 1) * window.stride[axis]
        + (window.size[axis] - 1) * window.dilation[axis]
        + 1
        for axis in range(2)
    ]
    margins = [
        (b, max(n - b - have, 0))
        for b, n, have in zip(window.before, needed, image.shape[1:3], strict=True)
    ]
    image = padded(out, image, [(0, 0), *margins, (0, 0)], fill)
    if list(image.shape[1:3]) != needed:
        image = sliced(out, image, Slice((0,) * 4, (1,) * 4, (result[0], *needed, image.shape[3])))
    return image, schema.Padding.VALID


def _operands(out: Exporter, node: Node) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Data, weights, bias and the result's type. LiteRT's int8 kernels want symmetric weights,
    and its uint8 kernels one scale.
    """
    (data, weights, bias), like = node.inputs, node.output
    if weights.quantization is None:
        zeros = constant(np.zeros(like.shape[-1]), np.float32)
        return data, weights, zeros if bias is OMITTED else bias, like
    if data.dtype.itemsize == 1:
        signed = weights.dtype == np.int8 and weights.zero_point == 0
        dtype = np.int8 if signed else np.uint8
        data, weights = out.with_signedness(data, dtype), out.with_signedness(weights, dtype)
        zero_point = like.zero_point + np.iinfo(dtype).min - np.iinfo(like.dtype).min
        like = Tensor(np.dtype(dtype), like.shape, Quantization((like.scale,), zero_point))
    if bias is OMITTED:
        bias = constant(
            np.zeros(like.shape[-1]), np.int32 if data.dtype.itemsize == 1 else np.int64
        )
    elif node.op == "DEPTHWISE_CONV_2D" and data.dtype == np.int16 and bias.dtype != np.int64:
        wide = constant(
            0 if bias.data is None else bias.data, np.int64
        )  # LiteRT's kernel needs that.
        bias = out.op("CAST", [bias], wide, bias.shape) if bias.data is None else wide
    assert weights.quantization is not None
    scaled = Quantization(tuple(data.scale * scale for scale in weights.quantization.scales))
    return data, weights, out.relabelled(bias, replace(bias, quantization=scaled)), like


def _convolution(out: Exporter, node: Node) -> Tensor:
    (data, weights, bias, like), window = _operands(out, node), node.attributes_as(Window)
    image, padding = _framed(out, data, node)
    options = {
        "padding": padding,
        "strideH": window.stride[0],
        "strideW": window.stride[1],
        "dilationHFactor": window.dilation[0],
        "dilationWFactor": window.dilation[1],
    }
    table = "Conv2D"
    if node.op == "DEPTHWISE_CONV_2D":
        table, options["depthMultiplier"] = "DepthwiseConv2D", like.shape[3] // data.shape[3]
    return out.converted(
        out.op(node.op, [image, weights, bias], like, None, table, **options), node.output
    )


def _fully_connected(out: Exporter, node: Node) -> Tensor:
    data, weights, bias, like = _operands(out, node)
    units, depth = weights.shape
    rows = out.reshape(data, (data.size // depth, depth))
    result = out.op(node.op, [rows, weights, bias], like, (rows.shape[0], units), "FullyConnected")
    return out.converted(result, node.output)


def _integer_matmul(out: Exporter, first: Tensor, second: Tensor, output: Tensor) -> Tensor:
    """Multiplies and sums, as LiteRT has no integer MATMUL. Slicing the depth bounds memory."""
    (batch, rows, columns), depth = output.shape, first.shape[2]
    step, total = max(_MAX_PRODUCTS // output.size, 1), None
    for start in range(0, depth, step):
        count = min(step, depth - start)
        left, right = (
            sliced(out, each, Slice((0, 0, start), (1, 1, 1), (*each.shape[:2], count)))
            for each in (first, second)
        )
        factors = [
            out.reshape(left, (batch, rows, 1, count)),
            out.reshape(right, (batch, 1, columns, count)),
        ]
        products = out.op("MUL", factors, output, (*output.shape, count), "Mul")
        part = out.op("SUM", [products, ints([3])], output, None, "Reducer")
        total = part if total is None else out.op("ADD", [total, part], output, None, "Add")
    assert total is not None
    return total


def _matmul(out: Exporter, node: Node) -> Tensor:
    first, second, _ = node.inputs
    if first.dtype == np.int32:
        return _integer_matmul(out, first, second, node.output)
    if second.dtype.itemsize == 1:  # Its int8 kernels assume a symmetric right side.
        first, second = out.real(first), out.real(second)
    result = out.op(
        "BATCH_MATMUL",
        [first, second],
        first if first.is_float else node.output,
        node.output.shape,
        "BatchMatMul",
        adjY=True,
    )
    return out.converted(result, node.output)


def _pool(out: Exporter, node: Node) -> Tensor:
    data, window, shape = node.inputs[0], node.attributes_as(Window), node.output.shape
    if node.op == "MAX_POOL_2D":
        return _pooled(out, node, data, -np.inf if data.is_float else np.iinfo(data.dtype).min)
    if _scheme(window, data.shape, shape) is not None:
        return _pooled(out, node, data)
    # Zeros that are padded in get counted, so each mean is corrected by the share of real taps.
    shares = []
    for axis in range(2):
        starts = np.arange(shape[axis + 1]) * window.stride[axis] - window.before[axis]
        ends = np.minimum(starts + window.size[axis], data.shape[axis + 1])
        shares.append((ends - np.maximum(starts, 0)) / window.size[axis])
    correction = np.outer(*shares)[..., None] ** (-0.5 if node.op == "L2_POOL_2D" else -1)
    mean = _pooled(out, node, out.real(data))
    corrected = out.op("MUL", [mean, constant(correction, np.float32)], mean, None, "Mul")
    return out.converted(corrected, node.output)


def _pooled(out: Exporter, node: Node, data: Tensor, fill: float | None = None) -> Tensor:
    window, (image, padding) = node.attributes_as(Window), _framed(out, data, node, fill)
    return out.op(
        node.op,
        [image],
        data,
        node.output.shape,
        "Pool2D",
        padding=padding,
        strideH=window.stride[0],
        strideW=window.stride[1],
        filterHeight=window.size[0],
        filterWidth=window.size[1],
    )


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _convolution),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), _pool),
    "FULLY_CONNECTED": _fully_connected,
    "MATMUL": _matmul,
}
