"""Elementwise operators."""

import math
from collections.abc import Callable

import numpy as np

from nndriver.backend.contract import DIVISION_BY_ZERO, illegal_value
from nndriver.graph.int16_tables import INTERPOLATED, function_table
from nndriver.graph.ir import Node
from nndriver.graph.quantized import (
    Addition,
    Multiplier,
    Quotient,
    SquaredDifference,
    stored_bounds,
)
from nndriver.model.types import Array
from nndriver.operators.attributes import Cast, Clamp, Coefficient
from nndriver_reference.codecs import (
    Body,
    decode,
    decode_real,
    divide_half_away,
    encode,
    encode_real,
    in_steps_of,
    rescale,
    round_half_away,
)


def _on_reals(function: Callable[..., Array]) -> Body:
    """Applies a function to real values. Other backends' tables for quantized inputs match this."""

    def body(node: Node, *stored: Array) -> Array:
        return encode_real(node.output, function(*map(decode_real, node.inputs, stored)))

    return body


def _additive(combine: Callable[[Array, Array], Array], saturates: bool = False) -> Body:
    def body(node: Node, *stored: Array) -> Array:
        first, second = map(decode, node.inputs, stored)
        if node.output.quantization is None:
            total = combine(first, second)
            if saturates and not node.output.is_float:
                limits = np.iinfo(node.output.dtype)
                total = np.clip(total, limits.min, limits.max)
            return encode(node.output, total)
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


def squared_difference(node: Node, *stored: Array) -> Array:
    if node.output.quantization is None or node.output.dtype != np.int16:
        first, second = map(decode_real, node.inputs, stored)
        return encode_real(node.output, (first - second) ** 2)
    plan, (first, second) = SquaredDifference.of(node), map(decode, node.inputs, stored)
    distance = np.abs(first * plan.first - second * plan.second)
    root = np.minimum(distance, plan.CAP) >> plan.DROPPED_BITS
    return encode(node.output, divide_half_away(root * root, 2**plan.SQUARE_FRACTION_BITS))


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


def divide(node: Node, *stored: Array) -> Array:
    """Plain integers floor, and give 0 for a divisor of 0, as Android's do."""
    output = node.output
    if output.dtype != np.int16:
        dividend, divisor = map(decode_real, node.inputs, stored)
        is_real = dividend.dtype.kind == "f"
        return encode_real(output, dividend / divisor if is_real else dividend // divisor)
    plan, (dividend, divisor) = Quotient.of(node), map(decode, node.inputs, stored)
    weighted = dividend * np.sign(divisor) * plan.weight
    steps = divide_half_away(weighted, np.maximum(np.abs(divisor), 1) << plan.shift)
    return encode(output, np.where(divisor == 0, dividend * 2**15, steps))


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


def _with_int16_table(otherwise: Body) -> Body:
    def body(node: Node, data: Array) -> Array | list[Array]:
        if data.dtype == np.int16:
            return np.asarray(function_table(node)[data.astype(np.int32) + 2**15])
        return otherwise(node, data)

    return body


def logarithm(node: Node, data: Array) -> Array:
    """A quantized type has no NaN, and gives its lowest value instead, as in LiteRT."""
    real = decode_real(node.inputs[0], data)
    return encode_real(node.output, np.log(real if node.output.is_float else np.maximum(real, 0)))


def power(node: Node, *stored: Array) -> Array:
    """Integers wrap, and a negative exponent gives the result rounded towards zero."""
    base, exponent = map(decode, node.inputs, stored)
    if node.output.is_float:
        return encode(node.output, np.power(base, exponent))
    vanishes = (exponent < 0) & (np.abs(base) != 1)
    return encode(node.output, np.where(vanishes, 0, np.power(base, np.abs(exponent))))


def _with_coefficient(function: Callable[[Array, float], Array]) -> Body:
    def body(node: Node, data: Array) -> Array:
        coefficient = node.attributes_as(Coefficient).value
        return encode_real(node.output, function(decode_real(node.inputs[0], data), coefficient))

    return body


def _gelu(x: Array, approximate: float) -> Array:
    if approximate:
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)))


def _division(
    on_integers: Callable[[Array, Array], Array], on_floats: Callable[[Array, Array], Array]
) -> Body:
    def body(node: Node, *stored: Array) -> Array:
        dividend, divisor = map(decode, node.inputs, stored)
        if node.output.is_float:
            return encode(node.output, on_floats(dividend, divisor))
        if not divisor.all():
            raise illegal_value(node, DIVISION_BY_ZERO)
        return encode(node.output, on_integers(dividend, divisor))

    return body


def select(node: Node, condition: Array, first: Array, second: Array) -> Array:
    output, (_, left, right) = node.output, node.inputs
    choices = in_steps_of(output, left, first), in_steps_of(output, right, second)
    return encode(output, np.where(condition, *choices))


def cast(node: Node, data: Array) -> Array:
    dtype, is_float = node.output.dtype, node.inputs[0].is_float
    if dtype.kind not in "iu" or (node.attributes_as(Cast).wraps and not is_float):
        return data.astype(dtype)
    limits = np.iinfo(dtype)
    wide = np.nan_to_num(data.astype(np.float64)) if is_float else data.astype(np.int64)
    inside = np.maximum(wide, limits.min).astype(dtype)
    return np.where(wide >= limits.max, dtype.type(limits.max), inside)


BODIES: dict[str, Body] = {
    "ADD": _additive(np.add),
    "SUB": _additive(np.subtract),
    "SATURATING_ADD": _additive(np.add, saturates=True),
    "SATURATING_SUB": _additive(np.subtract, saturates=True),
    "MUL": multiply,
    "DIV": divide,
    "MAXIMUM": _selective(np.maximum),
    "MINIMUM": _selective(np.minimum),
    "POW": power,
    "PRELU": prelu,
    "NEG": _on_reals(np.negative),
    "SIGN": _on_reals(np.sign),
    "ATAN2": _on_reals(np.arctan2),
    "STABLEHLO_AND": _on_reals(np.bitwise_and),
    "STABLEHLO_SHIFT_LEFT": _on_reals(np.left_shift),
    "RSQRT": _on_reals(lambda x: 1 / np.sqrt(x)),
    "LOGISTIC": _on_reals(lambda x: 1 / (1 + np.exp(-x))),
    "TANH": _on_reals(np.tanh),
    "ABS": _on_reals(np.abs),
    "EXP": _on_reals(np.exp),
    "LOG": logarithm,
    "SQRT": _on_reals(np.sqrt),
    "SIN": _on_reals(np.sin),
    "COS": _on_reals(np.cos),
    "FLOOR": _on_reals(np.floor),
    "CEIL": _on_reals(np.ceil),
    "ROUND": _on_reals(np.rint),
    "HARD_SWISH": _on_reals(lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "ELU": _with_coefficient(lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x))),
    "LEAKY_RELU": _with_coefficient(lambda x, alpha: np.where(x > 0, x, alpha * x)),
    "GELU": _with_coefficient(_gelu),
    "SQUARED_DIFFERENCE": squared_difference,
    "FLOOR_DIV": _division(np.floor_divide, lambda a, b: np.floor(a / b)),
    "FLOOR_MOD": _division(np.mod, np.mod),
    "TRUNCATE_DIV": _division(lambda a, b: np.sign(a * b) * (np.abs(a) // np.abs(b)), np.divide),
    "EQUAL": _on_reals(np.equal),
    "NOT_EQUAL": _on_reals(np.not_equal),
    "LESS": _on_reals(np.less),
    "LESS_EQUAL": _on_reals(np.less_equal),
    "GREATER": _on_reals(np.greater),
    "GREATER_EQUAL": _on_reals(np.greater_equal),
    "LOGICAL_AND": _on_reals(np.logical_and),
    "LOGICAL_OR": _on_reals(np.logical_or),
    "LOGICAL_NOT": _on_reals(np.logical_not),
    "SELECT": select,
    "CAST": cast,
    "CLAMP": clamp,
    "QUANTIZE": quantize,
    "DEQUANTIZE": _on_reals(lambda x: x),
}
BODIES |= {op: _with_int16_table(BODIES[op]) for op in INTERPOLATED}
