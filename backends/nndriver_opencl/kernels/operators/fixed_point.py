"""The two elementwise nodes that the integer LSTMs are made of, beside ordinary ones."""

from nndriver.graph.ir import Node
from nndriver_opencl.kernels.operators.elementwise import broadcast
from nndriver_opencl.kernels.syntax import lane, value_type, vector
from nndriver_opencl.kernels.writer import Emitter, KernelWriter


def on_lanes(writer: KernelWriter, node: Node, width: int, body: str, *names: str) -> str:
    """`body` gives one element of the output from one of each input, by these names."""
    pairs = list(zip(names, node.inputs, strict=True))
    parameters = ", ".join(f"{value_type(tensor)} {name}" for name, tensor in pairs)
    kind = value_type(node.output)
    scalar = writer.function(f"{node.op}_element", kind, parameters, body)
    lines = [
        f"const {value_type(each, width)} {name} = {broadcast(writer, each, node.output, width)};"
        for name, each in pairs
    ]
    lanes = [
        f"{scalar}(TENSORS, {', '.join(lane(name, width, each) for name in names)})"
        for each in range(width)
    ]
    return "\n".join([*lines, f"return {vector(kind, lanes)};"])


def _rescale(writer: KernelWriter, node: Node, width: int) -> str:
    body = "return rescale(x, mantissa, exponent);"
    return on_lanes(writer, node, width, body, "x", "mantissa", "exponent")


def _standardize(writer: KernelWriter, node: Node, width: int) -> str:
    body = writer.render("standardize", count=node.output.shape[-1], least=0)
    return on_lanes(writer, node, width, body, "x", "total", "squares")


EMITTERS: dict[str, Emitter] = {"RESCALE": _rescale, "STANDARDIZE": _standardize}
