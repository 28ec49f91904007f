"""Convolutions and fully connected layers."""

import numpy as np

from nndriver.graph.ir import OMITTED, Node
from nndriver.graph.quantized import channel_multipliers
from nndriver.model.types import Array
from nndriver.operators.attributes import Window
from nndriver_reference.codecs import Body, decode, encode, rescale, rescale_wide
from nndriver_reference.windows import taps


def _factors(node: Node, data: Array, weights: Array) -> tuple[Array, Array]:
    """The operands as float64, which sums these integers exactly and has a fast matrix product."""
    source, kernel = node.inputs[:2]
    return (
        data.astype(np.float64) - source.zero_point,
        weights.astype(np.float64) - kernel.zero_point,
    )


def _finish(node: Node, sums: Array, bias: Array) -> Array:
    if node.inputs[2] is not OMITTED:
        sums += decode(node.inputs[2], bias)
    if node.output.dtype == np.int16:
        sums = rescale_wide(sums.astype(np.int64), channel_multipliers(node))
    elif node.output.quantization is not None:
        wrapped = sums.astype(np.int64).astype(np.int32)  # Accumulators are 32 bits wide.
        sums = rescale(wrapped.astype(np.int64), channel_multipliers(node))
    elif not node.output.is_float:
        sums = sums.astype(np.int64)  # From there they wrap, as a float would not.
    return encode(node.output, sums)


def convolution(node: Node, data: Array, weights: Array, bias: Array) -> Array:
    image, kernel = _factors(node, data, weights)
    sums = np.zeros(node.output.shape)
    for row, column, region, elements in taps(image, node.attributes_as(Window), sums.shape):
        sums[region] += np.tensordot(elements, kernel[:, row, column].T, axes=1)
    return _finish(node, sums, bias)


def depthwise_convolution(node: Node, data: Array, weights: Array, bias: Array) -> Array:
    image, kernel = _factors(node, data, weights)
    image = np.repeat(image, kernel.shape[3] // image.shape[3], axis=3)
    sums = np.zeros(node.output.shape)
    for row, column, region, elements in taps(image, node.attributes_as(Window), sums.shape):
        sums[region] += elements * kernel[0, row, column]
    return _finish(node, sums, bias)


def fully_connected(node: Node, data: Array, weights: Array, bias: Array) -> Array:
    rows, kernel = _factors(node, data, weights)
    sums = rows.reshape(-1, kernel.shape[1]) @ kernel.T
    return _finish(node, sums.reshape(node.output.shape), bias)


def matmul(node: Node, data: Array, weights: Array, bias: Array) -> Array:
    if node.output.dtype == np.int32:  # Too wide for float64.
        return np.asarray(data @ weights.transpose(0, 2, 1))
    rows, kernels = _factors(node, data, weights)
    return _finish(node, rows @ kernels.transpose(0, 2, 1), bias)


BODIES: dict[str, Body] = {
    "CONV_2D": convolution,
    "DEPTHWISE_CONV_2D": depthwise_convolution,
    "FULLY_CONNECTED": fully_connected,
    "MATMUL": matmul,
}
