"""Pools, means and softmax."""

import math

import numpy as np

from nndriver.graph.ir import Node
from nndriver.graph.quantized import Summation, softmax_steps, softmax_table
from nndriver.model.types import Array
from nndriver.operators.attributes import Reduce, Softmax, Window
from nndriver_reference.codecs import Body, decode, divide_half_away, encode, rescale
from nndriver_reference.windows import taps


def _window_mean(node: Node, image: Array) -> Array:
    """Padding is not counted."""
    sums = np.zeros(node.output.shape, image.dtype)
    counts = np.zeros((1, *sums.shape[1:3], 1), np.int64)
    for _, _, region, elements in taps(image, node.attributes_as(Window), sums.shape):
        sums[region] += elements
        counts[region] += 1
    return sums / counts if node.output.is_float else divide_half_away(sums, counts)


def average_pool(node: Node, data: Array) -> Array:
    # With the zero point left in, as LiteRT has it: that decides which way ties round.
    wide = data.astype(np.float64 if node.output.is_float else np.int64)
    return _window_mean(node, wide).astype(node.output.dtype)


def l2_pool(node: Node, data: Array) -> Array:
    return encode(node.output, np.sqrt(_window_mean(node, decode(node.inputs[0], data) ** 2)))


def max_pool(node: Node, data: Array) -> Array:
    output = node.output
    lowest = -np.inf if output.is_float else np.iinfo(output.dtype).min
    largest = np.full(output.shape, lowest, output.dtype)
    for _, _, region, elements in taps(data, node.attributes_as(Window), output.shape):
        largest[region] = np.maximum(largest[region], elements)
    return largest


def mean(node: Node, data: Array) -> Array:
    source, output, axes = node.inputs[0], node.output, node.attributes_as(Reduce).axes
    count = math.prod(source.shape[axis] for axis in axes)
    total = decode(source, data).sum(axes).reshape(output.shape)
    if output.quantization is None:
        return encode(output, total / count)
    plan = Summation.of(node, count, divisor=count)
    return encode(output, rescale(total >> plan.shift, plan.multiplier))


def softmax(node: Node, data: Array) -> Array:
    source, output, attributes = node.inputs[0], node.output, node.attributes_as(Softmax)
    numbers = decode(source, data)
    distances = numbers.max(attributes.axis, keepdims=True) - numbers
    if output.quantization is None:
        powers = np.exp(-attributes.beta * distances)
        return encode(output, powers / powers.sum(attributes.axis, keepdims=True))
    powers = softmax_table(source, attributes.beta).astype(np.int64)[distances]
    total = powers.sum(attributes.axis, keepdims=True)
    return encode(output, divide_half_away(powers * softmax_steps(output), total * 256))


BODIES: dict[str, Body] = {
    "AVERAGE_POOL_2D": average_pool,
    "L2_POOL_2D": l2_pool,
    "MAX_POOL_2D": max_pool,
    "MEAN": mean,
    "SOFTMAX": softmax,
}
