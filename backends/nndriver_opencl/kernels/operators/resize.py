"""Bilinear resizing, from tables of each axis's neighbours."""

from functools import partial

from nndriver.graph.ir import Node
from nndriver.graph.sampling import WEIGHT_BITS, bilinear_neighbours
from nndriver_opencl.kernels.arithmetic import rounded
from nndriver_opencl.kernels.syntax import (
    coordinates,
    flat_index,
    lane,
    value_type,
    vector,
    vector_of,
)
from nndriver_opencl.kernels.writer import KernelWriter


def emit(writer: KernelWriter, node: Node, width: int) -> str | None:
    source, output = node.inputs[0], node.output
    if output.shape[3] % width:
        return None
    position = coordinates("i", output.shape)
    scalar, one = "float", "1.0f"
    if not output.is_float:  # A row of bytes mixes in 32 bits, which a GPU multiplies at once.
        scalar, one = "int" if output.dtype.itemsize == 1 else "long", str(1 << WEIGHT_BITS)
    kind, lines = vector_of(scalar, width), []
    for axis, name in ((1, "y"), (2, "x")):
        near = bilinear_neighbours(node, axis)
        for part, holder in (("lower", "uint"), ("upper", "uint"), ("weight", scalar)):
            table = writer.constant(node, name + part, partial(getattr, near, part))
            lines.append(f"const {holder} {name}_{part} = {writer.read(table, 1, position[axis])};")

    def corner(y: str, x: str) -> str:
        index = flat_index([position[0], f"y_{y}", f"x_{x}", position[3]], source.shape)
        return f"convert_{kind}({writer.read(source, width, index)})"

    for y in ("lower", "upper"):
        left, right = corner(y, "lower"), corner(y, "upper")
        lines.append(f"const {kind} {y} = {left} * ({one} - x_weight) + {right} * x_weight;")
    wide = kind if output.is_float else vector_of("long", width)
    terms = f"convert_{wide}(lower) * ({one} - y_weight) + convert_{wide}(upper) * y_weight"
    lines.append(f"const {wide} mixed = {terms};")
    lanes = [lane("mixed", width, each) for each in range(width)]
    if not output.is_float:
        bits = 2 * WEIGHT_BITS
        lanes = [f"(int)(({each} + (1L << {bits - 1}) - ({each} < 0)) >> {bits})" for each in lanes]
    lines.append(f"return {vector(value_type(output), [rounded(output, each) for each in lanes])};")
    return "\n".join(lines)
