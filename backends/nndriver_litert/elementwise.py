"""Elementwise nodes as LiteRT operators."""

from dataclasses import replace
from typing import Any

import numpy as np

from nndriver.graph.builder import constant
from nndriver.graph.int16_tables import INTERPOLATED, function_table
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.quantized import stored_bounds
from nndriver.model.types import Shape
from nndriver.operators.attributes import Cast, Clamp, Coefficient
from nndriver.operators.elementwise import COMPARISONS, FUSED_ACTIVATIONS
from nndriver_litert.exporter import REAL, Exporter, Translator, file_dtype, ints
from nndriver_litert.movement import tiled

_MAX_BROADCAST_RANK = 4  # Above it, some kernels abort the process.
_RELUS = dict(zip(FUSED_ACTIVATIONS.values(), ("RELU", "RELU_N1_TO_1", "RELU6"), strict=True))
_OPTION_TABLES = {name: name.title() for name in ("ADD", "SUB", "MUL", "DIV")}


def _aligned(out: Exporter, node: Node) -> tuple[list[Tensor], Shape]:
    """The inputs and the output's shape, with neighbouring axes joined if there are too many."""
    shape = node.output.shape
    if len(shape) <= _MAX_BROADCAST_RANK:
        return list(node.inputs), shape
    padded = [(1,) * (len(shape) - len(each.shape)) + each.shape for each in node.inputs]
    columns: list[tuple[int, ...]] = []
    for column in zip(*padded, shape, strict=True):
        if columns and [n == 1 for n in columns[-1]] == [n == 1 for n in column]:
            columns[-1] = tuple(a * b for a, b in zip(columns[-1], column, strict=True))
        elif column[-1] != 1:
            columns.append(column)
    *shapes, whole = (tuple(column[i] for column in columns) for i in range(len(padded) + 1))
    inputs = [out.reshape(each, s) for each, s in zip(node.inputs, shapes, strict=True)]
    if len(whole) <= _MAX_BROADCAST_RANK:
        return inputs, whole
    flat = (node.output.size,)
    return [out.reshape(tiled(out, each, whole), flat) for each in inputs], flat


def _in_float(
    out: Exporter, node: Node, name: str, table: str | None = None, **options: Any
) -> Tensor:
    """Computes a quantized operator in float, where LiteRT lacks it or ignores its scales."""
    (inputs, shape), output = _aligned(out, node), node.output
    like = REAL if output.quantization else output
    result = out.op(
        name, [*map(out.real, inputs)], like, shape, table or _OPTION_TABLES.get(name), **options
    )
    return out.converted(result, output)


def _same_name(out: Exporter, node: Node) -> Tensor:
    return _in_float(out, node, node.op)


def _arithmetic(out: Exporter, node: Node) -> Tensor:
    output = node.output
    ratios = [each.scale / output.scale for each in node.inputs] if output.quantization else [1]
    if output.dtype.itemsize == 2 or not all(2**-8 < ratio < 2**8 for ratio in ratios):
        return _same_name(out, node)
    inputs, shape = _aligned(out, node)
    return out.op(node.op, inputs, output, shape, node.op.title())


def _divide(out: Exporter, node: Node) -> Tensor:
    output = node.output
    if output.is_float or output.quantization is not None:
        return _same_name(out, node)
    # LiteRT fails on 0 and overflows on -1. For both, the HAL's quotient is the product.
    (dividend, divisor), shape = _aligned(out, node)
    flags = constant(False, bool)
    is_special = out.op(
        "LOGICAL_OR",
        [out.op("EQUAL", [divisor, ints(each)], flags, divisor.shape) for each in (0, -1)],
        flags,
        divisor.shape,
    )
    safe = out.op("SELECT_V2", [is_special, ints(1), divisor], divisor)
    product = out.op("MUL", [dividend, divisor], output, shape, "Mul")
    quotient = out.op("FLOOR_DIV", [dividend, safe], output, shape)
    return out.op("SELECT_V2", [is_special, product, quotient], output, shape)


def _compare(out: Exporter, node: Node) -> Tensor:
    inputs, shape = _aligned(out, node)
    if inputs[0].dtype == np.bool_:
        inputs = [out.op("CAST", [each], ints(0), each.shape) for each in inputs]
    return out.op(node.op, [*map(out.real, inputs)], node.output, shape)


def _prelu(out: Exporter, node: Node) -> Tensor:
    (data, alpha), shape = _aligned(out, node)
    data, alpha = out.real(data), out.real(alpha)
    negative = out.op("MUL", [out.op("MINIMUM", [data, REAL], data), alpha], REAL, shape, "Mul")
    total = out.op("ADD", [out.op("RELU", [data], data), negative], REAL, shape, "Add")
    return out.converted(total, node.output)


def _rsqrt(out: Exporter, node: Node) -> Tensor:
    """Avoids XNNPACK's RSQRT, which gives NaN for 0."""
    data = out.real(node.inputs[0])
    if out.has_only_constants:  # LiteRT's own DIV would clamp the infinity.
        return out.converted(out.op(node.op, [data], data), node.output)
    root = out.op("SQRT", [data], data)
    return out.converted(
        out.op("DIV", [constant(1, np.float32), root], data, None, "Div"), node.output
    )


def _power(out: Exporter, node: Node) -> Tensor:
    """Integers are squared bit by bit, as LiteRT's kernel neither wraps nor takes a negative."""
    if node.output.is_float:
        return _same_name(out, node)
    ((base, exponent), shape), flags = _aligned(out, node), constant(False, bool)
    known = None if exponent.data is None else exponent.data.astype(np.uint32)
    product, square = ints(1), base
    for bit in range(31 if known is None else min(int(known.max(initial=1)).bit_length(), 31)):
        higher = out.op("FLOOR_DIV", [exponent, ints(2**bit)], exponent)
        digit = out.op("FLOOR_MOD", [higher, ints(2)], exponent)
        is_set = out.op("EQUAL", [digit, ints(1)], flags, exponent.shape)
        factor = out.op("SELECT_V2", [is_set, square, ints(1)], base, shape)
        product = out.op("MUL", [product, factor], base, shape, "Mul")
        square = out.op("MUL", [square, square], base, None, "Mul")
    is_negative = out.op("LESS", [exponent, ints(0)], flags, exponent.shape)
    shrinks = out.op("NOT_EQUAL", [out.op("ABS", [base], base), ints(1)], flags, base.shape)
    vanishes = out.op("LOGICAL_AND", [is_negative, shrinks], flags, shape)
    return out.op("SELECT_V2", [vanishes, ints(0), product], node.output, shape)


def _of_positives(out: Exporter, node: Node) -> Tensor:
    """A quantized result for a negative input is that for 0, and not made from a NaN."""
    data = out.real(node.inputs[0])
    data = out.op("RELU", [data], data) if node.output.quantization else data
    return out.converted(out.op(node.op, [data], data), node.output)


def _with_int16_table(otherwise: Translator) -> Translator:
    """On some inputs, LiteRT's usual kernels fail, wrap or are steps from its reference ones."""

    def translator(out: Exporter, node: Node) -> Tensor | list[Tensor]:
        output, flat = node.output, (node.output.size,)
        if output.dtype != np.int16:
            return otherwise(out, node)
        codes = out.op("CAST", [out.reshape(node.inputs[0], flat)], ints(0), flat)
        rows = out.op("ADD", [codes, ints(2**15)], codes, flat, "Add")
        table = replace(output, shape=(2**16,), data=function_table(node))
        return out.op("GATHER", [table, rows], output, flat, "Gather")

    return translator


def _with_coefficient(out: Exporter, node: Node) -> Tensor:
    value = node.attributes_as(Coefficient).value
    if node.op == "GELU":
        return _in_float(out, node, "GELU", "Gelu", approximate=bool(value))
    if node.op == "LEAKY_RELU":
        return _in_float(out, node, "LEAKY_RELU", "LeakyRelu", alpha=value)
    data = out.real(node.inputs[0])
    scaled = out.op(
        "LEAKY_RELU", [out.op("ELU", [data], data)], data, None, "LeakyRelu", alpha=value
    )
    return out.converted(scaled, node.output)


def _clamp(out: Exporter, node: Node) -> Tensor:
    output, bounds = node.output, node.attributes_as(Clamp)
    data = out.converted(node.inputs[0], output)
    if (
        bounds in _RELUS
        and (output.is_float or output.dtype.itemsize == 1)
        and (output.is_float or output.quantization)
    ):
        return out.op(_RELUS[bounds], [data], output)
    limits = (bounds.low, bounds.high) if output.is_float else stored_bounds(bounds, output)
    return out.between(data, *limits)


def _select(out: Exporter, node: Node) -> Tensor:
    (condition, *choices), shape = _aligned(out, node)
    inputs = [condition, *(out.converted(each, node.output) for each in choices)]
    return out.op("SELECT_V2", inputs, node.output, shape)


def _cast(out: Exporter, node: Node) -> Tensor:
    data, output = node.inputs[0], node.output
    if output.is_float and output.dtype.itemsize == 2 and data.dtype != output.dtype:
        return out.rounded_to_half(
            data if data.is_float else out.op("CAST", [data], REAL, data.shape)
        )
    saturates = data.is_float or not node.attributes_as(Cast).wraps
    if (
        saturates
        and output.dtype.kind in "iu"
        and output.dtype.itemsize < min(4, file_dtype(data).itemsize)
    ):
        limits = np.iinfo(output.dtype)
        data = out.between(data, limits.min, limits.max)
    return (
        data
        if file_dtype(data) == file_dtype(output)
        else out.op("CAST", [data], output, data.shape)
    )


def _dequantize(out: Exporter, node: Node) -> Tensor:
    return out.real(node.inputs[0])


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(
        (
            *("ABS", "CEIL", "COS", "EXP", "FLOOR", "HARD_SWISH", "NEG", "ROUND"),
            *("SIN", "LOGISTIC", "TANH", "LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR"),
            *("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"),
        ),
        _same_name,
    ),
    **dict.fromkeys(("ADD", "SUB", "MUL"), _arithmetic),
    **dict.fromkeys(COMPARISONS, _compare),
    **dict.fromkeys(("ELU", "GELU", "LEAKY_RELU"), _with_coefficient),
    "DIV": _divide,
    "TRUNCATE_DIV": lambda out, node: _in_float(out, node, "DIV"),
    "PRELU": _prelu,
    "RSQRT": _rsqrt,
    "POW": _power,
    **dict.fromkeys(("LOG", "SQRT"), _of_positives),
    "CLAMP": _clamp,
    "SELECT": _select,
    "CAST": _cast,
    "QUANTIZE": lambda out, node: out.converted(node.inputs[0], node.output),
    "DEQUANTIZE": _dequantize,
}
TRANSLATORS |= {op: _with_int16_table(TRANSLATORS[op]) for op in INTERPOLATED}
