"""Each elementwise operator as one scalar expression, used alone and inside other kernels."""

import math
from collections.abc import Callable

import numpy as np

from nndriver.backend.contract import DIVISION_BY_ZERO
from nndriver.graph.int16_tables import INTERPOLATED, function_table
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.quantized import (
    Addition,
    Multiplier,
    Quotient,
    SquaredDifference,
    comparison_weights,
    stored_bounds,
)
from nndriver.model.types import Array, Shape
from nndriver.operators.attributes import Cast, Clamp, Coefficient
from nndriver_opencl.kernels.arithmetic import (
    requantized,
    rescaled,
    rounded,
    saturated,
    steps,
    unsigned_type,
    wrapping,
)
from nndriver_opencl.kernels.syntax import (
    coordinates,
    flat_index,
    float_literal,
    lane,
    literal,
    storage_type,
    strides_of,
    value_type,
    vector,
)
from nndriver_opencl.kernels.writer import KernelWriter

Expression = Callable[[KernelWriter, Node], str]
"""The output's stored value, from the inputs' stored values `a`, `b` and `c` and the index `i`."""


def emit(writer: KernelWriter, node: Node, width: int) -> str:
    output, names = node.output, "abc"[: len(node.inputs)]
    pairs = list(zip(names, node.inputs, strict=True))
    scalar = writer.function(
        f"{node.op}_element",
        value_type(output),
        ", ".join(["uint i", *(f"{value_type(tensor)} {name}" for name, tensor in pairs)]),
        f"return {rounded(output, EXPRESSIONS[node.op](writer, node))};",
    )
    lines = [
        f"const {value_type(tensor, width)} {name} = {broadcast(writer, tensor, output, width)};"
        for name, tensor in pairs
    ]
    lanes = [
        f"{scalar}(TENSORS, i + {each}, {', '.join(lane(name, width, each) for name in names)})"
        for each in range(width)
    ]
    return "\n".join([*lines, f"return {vector(value_type(output), lanes)};"])


def broadcast(writer: KernelWriter, tensor: Tensor, output: Tensor, width: int) -> str:
    if tensor.size == output.size:
        return writer.read(tensor, width, "i")
    shape: Shape = (1,) * (len(output.shape) - len(tensor.shape)) + tensor.shape
    strides = [0 if n == 1 else stride for n, stride in zip(shape, strides_of(shape), strict=True)]
    return writer.read_strided(tensor, width, output.shape, strides)


def _additive(symbol: str) -> Expression:
    def expression(writer: KernelWriter, node: Node) -> str:
        if node.output.quantization is None:
            return wrapping(node.output, "a", symbol, "b")
        plan = Addition.of(node)
        first = rescaled(f"{steps(node.inputs[0], 'a')} * {1 << plan.shift}", plan.first)
        second = rescaled(f"{steps(node.inputs[1], 'b')} * {1 << plan.shift}", plan.second)
        return saturated(node.output, rescaled(f"{first} {symbol} {second}", plan.result))

    return expression


def _saturating(symbol: str, builtin: str) -> Expression:
    def on_integers(writer: KernelWriter, node: Node) -> str:
        if node.output.dtype.itemsize == 4:
            return f"{builtin}(a, b)"
        return f"convert_{storage_type(node.output)}_sat(a {symbol} b)"

    return _by_type(_additive(symbol), on_integers)


def _squared_difference(writer: KernelWriter, node: Node) -> str:
    if node.output.dtype != np.int16:
        return _real_function("(a - b) * (a - b)", lambda a, b: (a - b) ** 2)(writer, node)
    plan = SquaredDifference.of(node)
    bits = plan.SQUARE_FRACTION_BITS
    distance = f"abs(a * {plan.first}L - b * {plan.second}L)"
    root = f"(min({distance}, {plan.CAP}UL) >> {plan.DROPPED_BITS})"
    return f"convert_short_sat(({root} * {root} + {1 << bits - 1}UL) >> {bits})"


def _divide(writer: KernelWriter, node: Node) -> str:
    if node.output.dtype != np.int16:
        return _real_function("a / b", np.divide)(writer, node)
    plan = Quotient.of(node)
    divisor = f"((long)abs(b) << {plan.shift})"
    size = f"((long)abs(a) * {plan.weight}L + {divisor} / 2) / {divisor}"
    return f"convert_short_sat(b == 0 ? a * 32768L : ((a < 0) != (b < 0) ? -1 : 1) * ({size}))"


def _integer_power(writer: KernelWriter, node: Node) -> str:
    body = writer.render("integer_power")
    function = writer.function("power", "int", "int a, int b", body, large=True)
    return f"{function}(TENSORS, a, b)"


def _comparison(symbol: str, exact: Callable[..., Array]) -> Expression:
    def expression(writer: KernelWriter, node: Node) -> str:
        if node.inputs[0].quantization is None or node.inputs[0].dtype != np.int16:
            return _real_function(f"a {symbol} b", exact)(writer, node)
        first, second = comparison_weights(node)
        return f"a {symbol} b" if first == second else f"a * {first}L {symbol} b * {second}L"

    return expression


def _multiply(writer: KernelWriter, node: Node) -> str:
    (first, second), output = node.inputs, node.output
    if output.quantization is None:
        return wrapping(output, "a", "*", "b")
    multiplier = Multiplier.of(first.scale * second.scale / output.scale)
    return saturated(output, rescaled(f"{steps(first, 'a')} * {steps(second, 'b')}", multiplier))


def _selective(name: str) -> Expression:
    def expression(writer: KernelWriter, node: Node) -> str:
        if node.output.is_float:
            return f"{name}_or_nan(a, b)"
        first, second = node.inputs
        output = node.output
        return f"{name}({requantized(first, output, 'a')}, {requantized(second, output, 'b')})"

    return expression


def _prelu(writer: KernelWriter, node: Node) -> str:
    data = node.inputs[0]
    kept = requantized(data, node.output, "a")
    return f"{steps(data, 'a')} >= 0 ? {kept} : {_multiply(writer, node)}"


def _clamp(writer: KernelWriter, node: Node) -> str:
    output, bounds = node.output, node.attributes_as(Clamp)
    if output.is_float:  # Not clamp(), which would turn a NaN into a bound.
        low, high = float_literal(bounds.low), float_literal(bounds.high)
        return f"a < {low} ? {low} : a > {high} ? {high} : a"
    low, high = (literal(output, bound) for bound in stored_bounds(bounds, output))
    return f"clamp({requantized(node.inputs[0], output, 'a')}, {low}, {high})"


def _quantize(writer: KernelWriter, node: Node) -> str:
    source, output = node.inputs[0], node.output
    if not source.is_float:
        return requantized(source, output, "a")
    return saturated(output, f"round_to_int(exact_quotient(a, {float_literal(output.scale)}))")


def _dequantize(writer: KernelWriter, node: Node) -> str:
    source = node.inputs[0]
    quantization = source.quantization
    if quantization is None:
        return "a"
    if quantization.axis is None:
        return f"{steps(source, 'a')} * {float_literal(source.scale)}"
    scales = writer.constant(node, "scales", lambda: np.array(quantization.scales, np.float32))
    return f"a * {writer.read(scales, 1, coordinates('i', source.shape)[quantization.axis])}"


def _real_function(on_numbers: str, exact: Callable[..., Array]) -> Expression:
    """Quantized, it is a table with an entry for every input, or every pair of inputs.

    A node's Coefficient is `{k}` in the expression, and the last argument of `exact`.
    """

    def table(node: Node, coefficient: list[float]) -> Array:
        output, axes = node.output, []
        if output.dtype == np.int16 and node.op in INTERPOLATED:
            return function_table(node)
        for source in node.inputs:
            codes = np.iinfo(source.dtype)
            axes.append((np.arange(codes.min, codes.max + 1) - source.zero_point) * source.scale)
        with np.errstate(all="ignore"):
            reals = exact(*np.meshgrid(*axes, indexing="ij"), *coefficient)
            if output.quantization is None:
                return reals
            scaled, limits = np.nan_to_num(reals / output.scale), np.iinfo(output.dtype)
        nearest = np.sign(scaled) * np.floor(np.abs(scaled) + 0.5) + output.zero_point
        return np.asarray(np.clip(nearest, limits.min, limits.max), output.dtype)

    def expression(writer: KernelWriter, node: Node) -> str:
        coefficient = [node.attributes.value] if isinstance(node.attributes, Coefficient) else []
        if node.inputs[0].quantization is None:
            return on_numbers.format(k=float_literal(*coefficient or [0]))
        entries = writer.constant(node, "table", lambda: table(node, coefficient))
        lowest = np.iinfo(node.inputs[0].dtype).min
        index = flat_index(
            [f"({name} - ({lowest}))" for name in "ab"[: len(node.inputs)]], entries.shape
        )
        return writer.read(entries, 1, index)

    return expression


def _by_type(on_floats: Expression, on_integers: Expression) -> Expression:
    """Quantized tensors stand for real numbers, and go with the floats."""

    def expression(writer: KernelWriter, node: Node) -> str:
        is_real = node.output.is_float or node.output.quantization is not None
        return (on_floats if is_real else on_integers)(writer, node)

    return expression


def _text(source: str) -> Expression:
    """`{kind}` is the output's value type, `{wide}` its unsigned form, and `{negated}` is -a."""

    def expression(writer: KernelWriter, node: Node) -> str:
        output = node.output
        negated = _negated(writer, node) if "{negated}" in source else ""
        return source.format(wide=unsigned_type(output), kind=value_type(output), negated=negated)

    return expression


def _negated(writer: KernelWriter, node: Node) -> str:
    """From a zero that the compiler cannot see. On an H100, NVIDIA's (driver 580) loses the sign
    when it folds a plain integer negation into a chain of min or max.
    """
    zero = writer.constant(node, "zero", lambda: np.zeros(1, node.output.dtype))
    return wrapping(node.output, writer.read(zero, 1, "0"), "-", "a")


def _integer_division(source: str, by_minus_one: str, by_zero_fails: bool = True) -> Expression:
    """Both divisors are undefined in OpenCL C: -1 when it divides the lowest integer."""

    def expression(writer: KernelWriter, node: Node) -> str:
        by_zero = f"({writer.fault(node, DIVISION_BY_ZERO)}, 0)" if by_zero_fails else "0"
        return _text(f"b == 0 ? {by_zero} : b == -1 ? {by_minus_one} : {source}")(writer, node)

    return expression


def _select(writer: KernelWriter, node: Node) -> str:
    output, (_, first, second) = node.output, node.inputs
    return f"a ? {requantized(first, output, 'b')} : {requantized(second, output, 'c')}"


def _cast(writer: KernelWriter, node: Node) -> str:
    source, output = node.inputs[0], node.output
    if output.dtype == np.bool_:
        return "a != 0"
    if output.is_float:
        return "(float)a"
    if source.is_float:
        return f"a != a ? 0 : convert_{storage_type(output)}_sat(a)"
    return f"convert_{storage_type(output)}{'' if node.attributes_as(Cast).wraps else '_sat'}(a)"


def _exact_gelu(x: Array, approximate: float) -> Array:
    if approximate:
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)))


_ROUNDS_UP = "(a % b != 0 && (a < 0) != (b < 0))"
_GELU = (
    "{k} != 0 ? near_quotient(a, 1 + exp(-1.595769122f * (a + 0.044715f * a * a * a)))"
    " : 0.5f * a * erfc(-a * M_SQRT1_2_F)"
)

EXPRESSIONS: dict[str, Expression] = {
    "ADD": _additive("+"),
    "SUB": _additive("-"),
    "SATURATING_ADD": _saturating("+", "add_sat"),
    "SATURATING_SUB": _saturating("-", "sub_sat"),
    "MUL": _multiply,
    "DIV": _by_type(
        _divide,
        _integer_division(f"a / b - {_ROUNDS_UP}", "{negated}", by_zero_fails=False),
    ),
    "FLOOR_DIV": _by_type(
        _text("floor_divide(a, b)"), _integer_division(f"a / b - {_ROUNDS_UP}", "{negated}")
    ),
    "FLOOR_MOD": _by_type(
        _text("floor_modulo(a, b)"), _integer_division(f"a % b + ({_ROUNDS_UP} ? b : 0)", "0")
    ),
    "TRUNCATE_DIV": _integer_division("a / b", "{negated}"),
    "MAXIMUM": _selective("max"),
    "MINIMUM": _selective("min"),
    "POW": _by_type(_text("pow(a, b)"), _integer_power),
    "PRELU": _prelu,
    "SQUARED_DIFFERENCE": _by_type(
        _squared_difference,
        _text("({kind})((({wide})a - b) * (({wide})a - b))"),
    ),
    "NEG": _by_type(_text("-a"), _text("{negated}")),
    "ABS": _by_type(_real_function("fabs(a)", np.abs), _text("a < 0 ? {negated} : a")),
    "RSQRT": _real_function("rsqrt(a)", lambda x: 1 / np.sqrt(x)),
    "LOGISTIC": _real_function("near_quotient(1, 1 + exp(-a))", lambda x: 1 / (1 + np.exp(-x))),
    "TANH": _real_function("tanh(a)", np.tanh),
    "EXP": _real_function("exp(a)", np.exp),
    "LOG": _real_function("log(a)", lambda x: np.log(np.maximum(x, 0))),
    "SQRT": _real_function("sqrt(a)", np.sqrt),
    "SIN": _real_function("sin(a)", np.sin),
    "COS": _real_function("cos(a)", np.cos),
    "FLOOR": _text("floor(a)"),
    "CEIL": _text("ceil(a)"),
    "ROUND": _text("rint(a)"),
    "HARD_SWISH": _real_function(
        "a * clamp(a + 3.0f, 0.0f, 6.0f) * (1.0f / 6.0f)", lambda x: x * np.clip(x + 3, 0, 6) / 6
    ),
    "ELU": _real_function(
        "a > 0 ? a : {k} * expm1(a)", lambda x, k: np.where(x > 0, x, k * np.expm1(x))
    ),
    "LEAKY_RELU": _real_function("a > 0 ? a : {k} * a", lambda x, k: np.where(x > 0, x, k * x)),
    "GELU": _real_function(_GELU, _exact_gelu),
    "EQUAL": _comparison("==", np.equal),
    "NOT_EQUAL": _comparison("!=", np.not_equal),
    "LESS": _comparison("<", np.less),
    "LESS_EQUAL": _comparison("<=", np.less_equal),
    "GREATER": _comparison(">", np.greater),
    "GREATER_EQUAL": _comparison(">=", np.greater_equal),
    "LOGICAL_AND": _text("a && b"),
    "LOGICAL_OR": _text("a || b"),
    "LOGICAL_NOT": _text("!a"),
    "SELECT": _select,
    "CAST": _cast,
    "CLAMP": _clamp,
    "QUANTIZE": _quantize,
    "DEQUANTIZE": _dequantize,
}
