"""DYNAMIC_UPDATE_SLICE: a copy with a slice replaced, or in a variable just the slice."""

import math

from nndriver.graph.ir import Node
from nndriver_opencl.kernels.syntax import coordinates, flat_index, value_type, widest
from nndriver_opencl.kernels.writer import FAULT, Kernel, KernelWriter

OPERATOR = "DYNAMIC_UPDATE_SLICE"


def update_kernel(writer: KernelWriter, node: Node) -> Kernel:
    operand, update, starts = node.inputs
    whole, part = operand.shape, update.shape
    moving = [axis for axis in range(len(whole)) if part[axis] != whole[axis]]
    width = widest(math.prod(part[max(moving, default=-1) + 1 :]))
    in_place = node.output in writer.target.patched
    position = coordinates("i", part if in_place else whole)
    for axis in moving:
        start = f"(uint)clamp({writer.read(starts, 1, f'{axis}u')}, 0, {whole[axis] - part[axis]})"
        position[axis] = f"({position[axis]} {'+' if in_place else '-'} {start})"
    return writer.finish_items(
        "update",
        (update if in_place else operand).size // width,
        operand=operand,
        update=update,
        width=width,
        kind=value_type(operand, width),
        fault=writer.pointer(FAULT) if in_place else None,
        index=flat_index(position, whole if in_place else part),
        inside=" && ".join(f"{position[axis]} < {part[axis]}u" for axis in moving) or "true",
    )
