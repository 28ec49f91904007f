"""Elementwise nodes on complex numbers, signs and bits. A complex64 is held as one long."""

from functools import partial

from nndriver.graph.ir import Node
from nndriver_opencl.kernels.arithmetic import rounded
from nndriver_opencl.kernels.operators.fixed_point import on_lanes
from nndriver_opencl.kernels.writer import Emitter, KernelWriter

_EXPRESSIONS = {
    "SIGN": "a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a",
    "ATAN2": "atan2(a, b)",
    "STABLEHLO_AND": "a & b",
    "STABLEHLO_SHIFT_LEFT": "(uint)b < 32 ? as_int((uint)a << b) : 0",
    "FROM_BITS": "as_float(a)",
    "REAL": "as_float2(a).s0",
    "IMAG": "as_float2(a).s1",
    "COMPLEX_ABS": "hypot(as_float2(a).s0, as_float2(a).s1)",
    # Turns clockwise by b half turns.
    "TWIDDLE": "as_long(as_float2(a) * cospi(b) + as_float2(a).s10 * (float2)(1, -1) * sinpi(b))",
    # Where b holds, the imaginary part becomes -0.
    "DROP_IMAG": "b ? as_long((int2)(as_int2(a).s0, INT_MIN)) : a",
}


def _emit(expression: str, writer: KernelWriter, node: Node, width: int) -> str:
    body = f"return {rounded(node.output, expression)};"
    return on_lanes(writer, node, width, body, *"ab"[: len(node.inputs)])


EMITTERS: dict[str, Emitter] = {op: partial(_emit, text) for op, text in _EXPRESSIONS.items()}
