"""Updates of part of a tensor: a changed copy, or in a variable's own buffer just that part."""

import math
from dataclasses import replace

from nndriver.graph.ir import Node
from nndriver_opencl.kernels.operators.elementwise import broadcast
from nndriver_opencl.kernels.syntax import (
    coordinates,
    flat_index,
    power_of_two_at_most,
    value_type,
    widest,
)
from nndriver_opencl.kernels.writer import FAULT, Kernel, KernelWriter

SLICE, MASKED = "DYNAMIC_UPDATE_SLICE", "MASKED_UPDATE"
UPDATES = (SLICE, MASKED)
"""Their inputs are the operand, the update, and where it goes."""
_SHORTEST_RUN, _TURNS = 4, 4


def as_masked(node: Node) -> Node | None:
    """A SELECT that replaces whole runs of its last input, as a batch's cache updates do."""
    mask, update, operand = node.inputs
    masked = replace(node, op=MASKED, inputs=(operand, update, mask))
    is_alike = operand.quantization == update.quantization == node.output.quantization
    fits = operand.shape == node.output.shape and is_alike
    return masked if fits and _run_of(masked) >= _SHORTEST_RUN else None


def _run_of(node: Node) -> int:
    """How many neighbouring elements share one element of the mask."""
    run, mask = 1, (1,) * len(node.output.shape) + node.inputs[2].shape
    for extent, own in zip(reversed(node.output.shape), reversed(mask), strict=False):
        if own != 1:
            break
        run *= extent
    return run


def masked_kernel(writer: KernelWriter, node: Node) -> Kernel:
    (operand, update, mask), run = node.inputs, _run_of(node)
    width = widest(run)
    lanes = power_of_two_at_most(run // width // _TURNS)
    return writer.finish_items(
        "masked_update",
        operand.size // run * lanes,
        operand=operand,
        width=width,
        run=run,
        lanes=lanes,
        fault=writer.pointer(FAULT) if node.output in writer.target.patched else None,
        mask=broadcast(writer, mask, operand, 1),
        update=broadcast(writer, update, operand, width),
    )


def slice_kernel(writer: KernelWriter, node: Node) -> Kernel:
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
        "slice_update",
        (update if in_place else operand).size // width,
        operand=operand,
        update=update,
        width=width,
        kind=value_type(operand, width),
        fault=writer.pointer(FAULT) if in_place else None,
        index=flat_index(position, whole if in_place else part),
        inside=" && ".join(f"{position[axis]} < {part[axis]}u" for axis in moving) or "true",
    )
