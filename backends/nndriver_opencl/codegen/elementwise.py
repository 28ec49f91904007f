"""Each elementwise operator as one scalar expression, used alone and inside other kernels."""

from collections.abc import Callable

import numpy as np

from nndriver.graph.ir import Node, Tensor
from nndriver.graph.quantized import Addition, Multiplier, stored_bounds
from nndriver.model.types import Array, Shape
from nndriver.operators.attributes import Clamp
from nndriver_opencl.codegen.arithmetic import requantized, rescaled, rounded, saturated, steps
from nndriver_opencl.codegen.syntax import (
    coordinates,
    float_literal,
    lane,
    literal,
    strides_of,
    value_type,
    vector,
)
from nndriver_opencl.codegen.writer import KernelWriter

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


def _wrapping(output: Tensor, first: str, symbol: str, second: str) -> str:
    """Signed overflow is undefined in OpenCL C, and unsigned overflow wraps."""
    if output.is_float:
        return f"{first} {symbol} {second}"
    kind = value_type(output)
    unsigned = "ulong" if kind == "long" else "uint"
    return f"({kind})(({unsigned}){first} {symbol} ({unsigned}){second})"


def _additive(symbol: str) -> Expression:
    def expression(writer: KernelWriter, node: Node) -> str:
        if node.output.quantization is None:
            return _wrapping(node.output, "a", symbol, "b")
        plan = Addition.of(node)
        first = rescaled(f"{steps(node.inputs[0], 'a')} * {1 << plan.shift}", plan.first)
        second = rescaled(f"{steps(node.inputs[1], 'b')} * {1 << plan.shift}", plan.second)
        return saturated(node.output, rescaled(f"{first} {symbol} {second}", plan.result))

    return expression


def _multiply(writer: KernelWriter, node: Node) -> str:
    (first, second), output = node.inputs, node.output
    if output.quantization is None:
        return _wrapping(output, "a", "*", "b")
    multiplier = Multiplier.of(first.scale * second.scale / output.scale)
    return saturated(output, rescaled(f"{steps(first, 'a')} * {steps(second, 'b')}", multiplier))


def _divide(writer: KernelWriter, node: Node) -> str:
    if node.output.is_float:
        return "a / b"
    negated = _wrapping(node.output, "0", "-", "a")
    return f"b == 0 ? 0 : b == -1 ? {negated} : a / b - (a % b != 0 && (a < 0) != (b < 0))"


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
    return saturated(output, f"round_to_int(a / {float_literal(output.scale)})")


def _dequantize(writer: KernelWriter, node: Node) -> str:
    source = node.inputs[0]
    quantization = source.quantization
    if quantization is None:
        return "a"
    if quantization.axis is None:
        return f"{steps(source, 'a')} * {float_literal(source.scale)}"
    scales = writer.constant(node, "scales", lambda: np.array(quantization.scales, np.float32))
    return f"a * {writer.read(scales, 1, coordinates('i', source.shape)[quantization.axis])}"


def _curve(on_floats: str, exact: Callable[[Array], Array]) -> Expression:
    """A function of one real number. Quantized, it is a table with an entry for every input."""

    def table(source: Tensor, output: Tensor) -> Array:
        codes, limits = np.iinfo(source.dtype), np.iinfo(output.dtype)
        reals = (np.arange(codes.min, codes.max + 1) - source.zero_point) * source.scale
        with np.errstate(all="ignore"):
            scaled = np.nan_to_num(exact(reals) / output.scale)
        nearest = np.sign(scaled) * np.floor(np.abs(scaled) + 0.5) + output.zero_point
        return np.asarray(np.clip(nearest, limits.min, limits.max), output.dtype)

    def expression(writer: KernelWriter, node: Node) -> str:
        source = node.inputs[0]
        if source.quantization is None:
            return on_floats
        entries = writer.constant(node, "table", lambda: table(source, node.output))
        return writer.read(entries, 1, f"a - ({np.iinfo(source.dtype).min})")

    return expression


EXPRESSIONS: dict[str, Expression] = {
    "ADD": _additive("+"),
    "SUB": _additive("-"),
    "MUL": _multiply,
    "DIV": _divide,
    "MAXIMUM": _selective("max"),
    "MINIMUM": _selective("min"),
    "POW": lambda writer, node: "pow(a, b)",
    "PRELU": _prelu,
    "NEG": lambda writer, node: _wrapping(
        node.output, "" if node.output.is_float else "0", "-", "a"
    ),
    "RSQRT": _curve("rsqrt(a)", lambda x: 1 / np.sqrt(x)),
    "LOGISTIC": _curve("1.0f / (1.0f + exp(-a))", lambda x: 1 / (1 + np.exp(-x))),
    "TANH": _curve("tanh(a)", np.tanh),
    "CLAMP": _clamp,
    "QUANTIZE": _quantize,
    "DEQUANTIZE": _dequantize,
}
