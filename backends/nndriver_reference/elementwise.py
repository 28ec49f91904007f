"""Elementwise operators."""

from collections.abc import Callable

import numpy as np

from nndriver.graph.ir import Node
from nndriver.graph.quantized import Addition, Multiplier, stored_bounds
from nndriver.model.types import Array
from nndriver.operators.attributes import Clamp
from nndriver_reference.codecs import (
    Body,
    decode,
    decode_real,
    encode,
    encode_real,
    in_steps_of,
    rescale,
    round_half_away,
)


def _on_reals(function: Callable[..., Array]) -> Body:
    """For a quantized input, this defines the table that other backends look up."""

    def body(node: Node, *stored: Array) -> Array:
        return encode_real(node.output, function(*map(decode_real, node.inputs, stored)))

    return body


def _additive(combine: Callable[[Array, Array], Array]) -> Body:
    def body(node: Node, *stored: Array) -> Array:
        first, second = map(decode, node.inputs, stored)
        if node.output.quantization is None:
            return encode(node.output, combine(first, second))
        plan = Addition.of(node)
        total = combine(
            rescale(first << plan.shift, plan.first), rescale(second << plan.shift, plan.second)
        )
        return encode(node.output, rescale(total, plan.result))

    return body


def _selective(choose: Callable[[Array, Array], Array]) -> Body:
    def body(node: Node, first: Array, second: Array) -> Array:
        output, (left, right) = node.output, node.inputs
        return encode(
            output, choose(in_steps_of(output, left, first), in_steps_of(output, right, second))
        )

    return body


def _product(node: Node, first: Array, second: Array) -> Array:
    left, right = node.inputs
    product = np.asarray(decode(left, first) * decode(right, second))
    if node.output.quantization is None:
        return product
    return rescale(product, Multiplier.of(left.scale * right.scale / node.output.scale))


def multiply(node: Node, first: Array, second: Array) -> Array:
    return encode(node.output, _product(node, first, second))


def prelu(node: Node, data: Array, alpha: Array) -> Array:
    source = node.inputs[0]
    positive = in_steps_of(node.output, source, data)
    negative = _product(node, data, alpha)
    return encode(node.output, np.where(decode(source, data) >= 0, positive, negative))


def _divide(dividend: Array, divisor: Array) -> Array:
    """Integers floor, and give 0 for a divisor of 0, as Android's do."""
    return dividend / divisor if dividend.dtype.kind == "f" else dividend // divisor


def clamp(node: Node, data: Array) -> Array:
    output, bounds = node.output, node.attributes_as(Clamp)
    if output.is_float:
        return encode(output, np.clip(data, bounds.low, bounds.high))
    stored = encode(output, in_steps_of(output, node.inputs[0], data))
    return np.clip(stored, *stored_bounds(bounds, output))


def quantize(node: Node, data: Array) -> Array:
    source, output = node.inputs[0], node.output
    if not source.is_float:
        return encode(output, in_steps_of(output, source, data))
    # The division is float32's, as in LiteRT: in float64, ties would fall elsewhere.
    return encode(output, round_half_away(data.astype(np.float32) / np.float32(output.scale)))


BODIES: dict[str, Body] = {
    "ADD": _additive(np.add),
    "SUB": _additive(np.subtract),
    "MUL": multiply,
    "DIV": _on_reals(_divide),
    "MAXIMUM": _selective(np.maximum),
    "MINIMUM": _selective(np.minimum),
    "POW": _on_reals(np.power),
    "PRELU": prelu,
    "NEG": _on_reals(np.negative),
    "RSQRT": _on_reals(lambda x: 1 / np.sqrt(x)),
    "LOGISTIC": _on_reals(lambda x: 1 / (1 + np.exp(-x))),
    "TANH": _on_reals(np.tanh),
    "CLAMP": clamp,
    "QUANTIZE": quantize,
    "DEQUANTIZE": _on_reals(lambda x: x),
}
