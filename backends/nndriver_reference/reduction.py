"""Pools, reductions and softmax."""

import math
from collections.abc import Callable

import numpy as np

from nndriver.graph import int16_tables
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.quantized import Summation, softmax_steps, softmax_table
from nndriver.model.types import Array
from nndriver.operators.attributes import Reduce, RunningSum, Softmax, Window
from nndriver_reference.codecs import Body, decode, divide_half_away, encode, rescale
from nndriver_reference.windows import taps


def _window_mean(node: Node, image: Array) -> Array:
    """The mean of each window, not counting padding."""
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
    largest = np.full(output.shape, _lowest(output), output.dtype)
    for _, _, region, elements in taps(data, node.attributes_as(Window), output.shape):
        largest[region] = np.maximum(largest[region], elements)
    return largest


def _summation(averages: bool) -> Body:
    def body(node: Node, data: Array) -> Array:
        source, output, axes = node.inputs[0], node.output, node.attributes_as(Reduce).axes
        count = math.prod(source.shape[axis] for axis in axes)
        total = decode(source, data).sum(axes).reshape(output.shape)
        if output.quantization is None:
            if averages and not output.is_float:  # As in LiteRT, it is rounded towards zero.
                return encode(output, (total - np.fmod(total, count)) // count)
            return encode(output, total / count if averages else total)
        plan = Summation.of(node, count, divisor=count if averages else 1)
        return encode(output, rescale(total >> plan.shift, plan.multiplier))

    return body


def _fold(function: np.ufunc, identity: Callable[[Tensor], float]) -> Body:
    def body(node: Node, data: Array) -> Array:
        output, axes = node.output, node.attributes_as(Reduce).axes
        wide = data.astype(np.float64) if output.is_float else data
        total = function.reduce(wide, axes, dtype=wide.dtype, initial=identity(output))
        return np.asarray(np.reshape(total, output.shape), output.dtype)

    return body


def _lowest(tensor: Tensor) -> float:
    return -math.inf if tensor.is_float else np.iinfo(tensor.dtype).min


def _highest(tensor: Tensor) -> float:
    return math.inf if tensor.is_float else np.iinfo(tensor.dtype).max


def _position(find: Callable[[Array, int], Array]) -> Body:
    """ARGMAX or ARGMIN. The first of equals wins, and a NaN wins over every number."""

    def body(node: Node, data: Array) -> Array:
        (axis,) = node.attributes_as(Reduce).axes
        return np.asarray(find(data, axis), node.output.dtype).reshape(node.output.shape)

    return body


def top_indexes(node: Node, rows: Array) -> Array:
    """Largest first, and the earlier of equals first. Sorting puts NaN above every number."""
    backwards = np.argsort(rows[:, ::-1], axis=1, stable=True)[:, ::-1]
    return np.asarray(rows.shape[1] - 1 - backwards[:, : node.output.shape[1]], node.output.dtype)


def _int16_softmax(node: Node, distances: Array) -> Array:
    attributes = node.attributes_as(Softmax)
    powers = int16_tables.softmax_powers(node.inputs[0], attributes.beta).astype(np.int64)[
        distances
    ]
    total = powers.sum(attributes.axis, keepdims=True)
    bits = np.frexp(total)[1].astype(np.int64)
    fraction = (((total << 17) + (1 << bits - 1)) >> bits) - 2**16
    reciprocal = int16_tables.softmax_reciprocals()[np.minimum(fraction, 2**16 - 1)]
    return encode(node.output, (powers * reciprocal + (1 << bits - 2)) >> bits - 1)


def softmax(node: Node, data: Array) -> Array:
    source, output, attributes = node.inputs[0], node.output, node.attributes_as(Softmax)
    numbers = decode(source, data)
    distances = numbers.max(attributes.axis, keepdims=True) - numbers
    if output.quantization is None:
        powers = np.exp(-attributes.beta * distances)
        return encode(output, powers / powers.sum(attributes.axis, keepdims=True))
    if source.dtype == np.int16:
        return _int16_softmax(node, distances)
    powers = softmax_table(source, attributes.beta).astype(np.int64)[distances]
    total = powers.sum(attributes.axis, keepdims=True)
    return encode(output, divide_half_away(powers * softmax_steps(output), total * 256))


def running_sum(node: Node, data: Array) -> Array:
    options = node.attributes_as(RunningSum)
    terms = np.moveaxis(decode(node.inputs[0], data), options.axis, 0)
    order = slice(None, None, -1 if options.reverse else 1)
    sums = np.cumsum(terms[order], axis=0)
    if options.exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return encode(node.output, np.moveaxis(sums[order], 0, options.axis))


BODIES: dict[str, Body] = {
    "CUMSUM": running_sum,
    "AVERAGE_POOL_2D": average_pool,
    "L2_POOL_2D": l2_pool,
    "MAX_POOL_2D": max_pool,
    "MEAN": _summation(averages=True),
    "REDUCE_SUM": _summation(averages=False),
    "REDUCE_PROD": _fold(np.multiply, lambda _: 1),
    "REDUCE_MAX": _fold(np.maximum, _lowest),
    "REDUCE_MIN": _fold(np.minimum, _highest),
    "REDUCE_ANY": _fold(np.logical_or, lambda _: False),
    "REDUCE_ALL": _fold(np.logical_and, lambda _: True),
    "ARGMAX": _position(np.argmax),
    "ARGMIN": _position(np.argmin),
    "TOP_INDEXES": top_indexes,
    "SOFTMAX": softmax,
}
