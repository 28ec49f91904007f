"""What several families share: rounding, requantization and the end of a weighted sum."""

import numpy as np

from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.graph.quantized import Multiplier, channel_multipliers
from nndriver_opencl.kernels.syntax import (
    lane,
    setting,
    storage_type,
    value_type,
    vector,
    vector_of,
)
from nndriver_opencl.kernels.writer import KernelWriter


def rounded(tensor: Tensor, value: str) -> str:
    """Fused or not, a result has the range and precision of its type, and not of its register."""
    if tensor.dtype.itemsize >= 4 or tensor.quantization is not None:
        return value
    return f"round_to_half({value})" if tensor.is_float else f"({storage_type(tensor)})({value})"


def unsigned_type(tensor: Tensor) -> str:
    return "ulong" if tensor.dtype.itemsize == 8 else "uint"


def wrapping(output: Tensor, first: str, symbol: str, second: str) -> str:
    """Signed overflow is undefined in OpenCL C, and unsigned overflow wraps."""
    if output.is_float:
        return f"{first} {symbol} {second}"
    wide = unsigned_type(output)
    return f"({value_type(output)})(({wide}){first} {symbol} ({wide}){second})"


def sort_key(tensor: Tensor, value: str) -> str:
    """A signed integer that sorts as the stored value does."""
    if tensor.is_float:
        return f"sort_key({value})"
    return f"as_int({value} ^ 0x80000000u)" if tensor.dtype == np.uint32 else value


def steps(tensor: Tensor, stored: str) -> str:
    """The stored value without its zero point."""
    return f"({stored} - {setting(tensor.zero_point)})" if tensor.zero_point else stored


def saturated(tensor: Tensor, value: str) -> str:
    """From steps of the tensor's scale to its stored value."""
    limits, zero = np.iinfo(tensor.dtype), tensor.zero_point
    low, high = setting(limits.min - zero), setting(limits.max - zero)
    return f"(clamp({value}, {low}, {high}) + {setting(zero)})"


def rescaled(value: str, multiplier: Multiplier) -> str:
    parts = f"{setting(multiplier.mantissa)}, {setting(multiplier.exponent)}"
    return f"{_scaler([multiplier])}({value}, {parts})"


def _scaler(multipliers: list[Multiplier]) -> str:
    """The cheapest function that applies them all."""
    largest = max(each.exponent for each in multipliers)
    return "rescale" if largest > 0 else "scale_well_down" if largest < 0 else "scale_down"


def requantized(source: Tensor, target: Tensor, stored: str, guard_bits: int = 0) -> str:
    """A stored value of one tensor as a stored value of another."""
    if source.quantization is None or (source.dtype, source.quantization) == (
        target.dtype,
        target.quantization,
    ):
        return stored
    value = steps(source, stored)
    if source.scale != target.scale:
        multiplier = Multiplier.of(source.scale / target.scale / 2**guard_bits)
        value = rescaled(f"{value} * {1 << guard_bits}", multiplier)
    return saturated(target, value)


def sum_type(node: Node, width: int) -> str:
    """What accumulates a weighted sum."""
    if node.output.is_float:
        return vector_of("float", width)
    return vector_of("int" if node.output.dtype.itemsize == 1 else "long", width)


def finisher(
    writer: KernelWriter, node: Node, width: int, bias: Tensor, scales: Tensor | None = None
) -> str:
    """A function of (sum, channel) that scales, adds the bias and gives the node's output."""
    output, total = node.output, sum_type(node, width)
    lines = [f"sum *= {writer.read(scales, width, 'channel')};"] if scales else []
    if bias is not OMITTED:
        lines.append(f"sum += convert_{total}({writer.read(bias, width, 'channel')});")
    sums = [lane("sum", width, each) for each in range(width)]
    if output.quantization is None:
        lanes = [rounded(output, f"({value_type(output)}){each}") for each in sums]
    else:
        multipliers = channel_multipliers(node)
        for part in ("mantissa", "exponent"):
            column = np.array([getattr(each, part) for each in multipliers], np.int32)
            value = setting(column[0])
            if np.any(column != column[0]):
                value = writer.read(writer.constant(node, part, column.copy), width, "channel")
            lines.append(f"const {vector_of('int', width)} {part} = {value};")
        scale = _scaler(multipliers) if output.dtype.itemsize == 1 else "rescale_wide"
        lanes = [
            saturated(
                output,
                f"{scale}({each}, {lane('mantissa', width, i)}, {lane('exponent', width, i)})",
            )
            for i, each in enumerate(sums)
        ]
    lines.append(f"return {vector(value_type(output), lanes)};")
    return writer.function(
        "finish", value_type(output, width), f"{total} sum, uint channel", "\n".join(lines)
    )
