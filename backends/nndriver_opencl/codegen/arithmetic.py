"""What several families share: rounding, requantization and the end of a weighted sum."""

import numpy as np

from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.graph.quantized import Multiplier, channel_multipliers
from nndriver_opencl.codegen.syntax import lane, storage_type, value_type, vector
from nndriver_opencl.codegen.writer import KernelWriter


def rounded(tensor: Tensor, value: str) -> str:
    """Fused or not, a float16 result has float16's range and precision."""
    return f"round_to_half({value})" if storage_type(tensor) == "half" else value


def steps(tensor: Tensor, stored: str) -> str:
    """The stored value without its zero point."""
    return f"({stored} - ({tensor.zero_point}))" if tensor.zero_point else stored


def saturated(tensor: Tensor, value: str) -> str:
    """From steps of the tensor's scale to its stored value."""
    limits, zero = np.iinfo(tensor.dtype), tensor.zero_point
    return f"(clamp({value}, {limits.min - zero}, {limits.max - zero}) + ({zero}))"


def rescaled(value: str, multiplier: Multiplier) -> str:
    return f"rescale({value}, {multiplier.mantissa}, {multiplier.exponent})"


def requantized(source: Tensor, target: Tensor, stored: str) -> str:
    """A stored value of one tensor as a stored value of another."""
    if source.quantization is None or (source.dtype, source.quantization) == (
        target.dtype,
        target.quantization,
    ):
        return stored
    value = steps(source, stored)
    if source.scale != target.scale:
        value = rescaled(value, Multiplier.of(source.scale / target.scale))
    return saturated(target, value)


def finisher(writer: KernelWriter, node: Node, width: int, bias: Tensor) -> str:
    """A function of (sum, channel) that adds the bias and gives the node's output."""
    output, kind = node.output, value_type(node.output, width)
    lines = [] if bias is OMITTED else [f"sum += {writer.read(bias, width, 'channel')};"]
    sums = [lane("sum", width, each) for each in range(width)]
    if output.is_float:
        lanes = [rounded(output, each) for each in sums]
    elif len(set(multipliers := channel_multipliers(node))) == 1:
        lanes = [saturated(output, rescaled(each, multipliers[0])) for each in sums]
    else:
        for part in ("mantissa", "exponent"):
            column = np.array([getattr(each, part) for each in multipliers], np.int32)
            table = writer.constant(node, part, column.copy)
            lines.append(f"const {kind} {part} = {writer.read(table, width, 'channel')};")
        scale = "rescale" if any(each.exponent > 0 for each in multipliers) else "scale_down"
        lanes = [
            saturated(
                output,
                f"{scale}({total}, {lane('mantissa', width, i)}, {lane('exponent', width, i)})",
            )
            for i, total in enumerate(sums)
        ]
    lines.append(f"return {vector(value_type(output), lanes)};")
    return writer.function("finish", kind, f"{kind} sum, uint channel", "\n".join(lines))
