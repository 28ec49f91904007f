"""Updates of part of a tensor: as an index function, or as a patch in a variable's own buffer."""

import math
from dataclasses import replace

from nndriver.graph.ir import Node, Tensor
from nndriver.model.types import Shape
from nndriver_opencl.kernels.operators.elementwise import broadcast
from nndriver_opencl.kernels.syntax import (
    ceil_div,
    coordinates,
    flat_index,
    merged_axes,
    power_of_two_at_most,
    strides_of,
    value_type,
    weighted_sum,
    widest,
)
from nndriver_opencl.kernels.writer import FAULT, Emitter, Kernel, KernelWriter

OPERATOR = "DYNAMIC_UPDATE_SLICE"
SLICE_PATCH, MASKED_PATCH = "PATCH_SLICE", "PATCH_MASKED"
PATCHES = (SLICE_PATCH, MASKED_PATCH)
"""Their inputs are a variable's old value, the update, and where it goes."""
PREVIEW = "preview"
"""The attributes of a node that gives an old value as a later patch will leave it."""
_SHORTEST_RUN, _MOST_LANES, _MOST_CHOICES = 4, 64, 16


def as_patch(node: Node) -> Node | None:
    """Also for a SELECT that replaces rows or columns of its last input, as in a batch."""
    if node.op == OPERATOR:
        return replace(node, op=SLICE_PATCH) if node.inputs[1].size else None
    if node.op != "SELECT":
        return None
    mask, update, operand = node.inputs
    patch = replace(node, op=MASKED_PATCH, inputs=(operand, update, mask))
    is_alike = operand.quantization == update.quantization == node.output.quantization
    fits = operand.shape == node.output.shape and is_alike
    is_column = update.shape[-1:] == (1,) and mask.size * _SHORTEST_RUN <= operand.size
    return patch if fits and (is_column or _masked_run(patch) >= _SHORTEST_RUN) else None


def _masked_run(node: Node) -> int:
    """How many neighbouring elements share one element of the mask."""
    run, mask = 1, (1,) * len(node.output.shape) + node.inputs[2].shape
    for extent, own in zip(reversed(node.output.shape), reversed(mask), strict=False):
        if own != 1:
            break
        run *= extent
    return run


def _starts(writer: KernelWriter, node: Node) -> dict[int, str]:
    """For each axis along which the slice can move."""
    operand, update, starts = node.inputs
    room = (whole - part for whole, part in zip(operand.shape, update.shape, strict=True))
    return {
        axis: f"(uint)clamp({writer.read(starts, 1, f'{axis}u')}, 0, {last})"
        for axis, last in enumerate(room)
        if last
    }


def _slice_width(node: Node, starts: dict[int, str]) -> int:
    return widest(math.prod(node.output.shape[max(starts, default=-1) + 1 :]))


def updated_at(
    writer: KernelWriter, node: Node, width: int, position: list[str], index: str
) -> str | None:
    """As an emitter, for a position and its flat index. The compiler cannot tell from an index
    alone that many positions share a part of the update, and would compute that for each.

    Both inputs are read wherever the update is, so that no load is behind a branch.
    """
    (operand, update, place), lines = node.inputs, []
    if node.op == MASKED_PATCH:
        if math.gcd(_masked_run(node), operand.shape[-1]) % width:
            return None
        given = _broadcast_at(writer, update, width, position)
        is_inside = _broadcast_at(writer, place, 1, position)
    else:
        starts, tests, within = _starts(writer, node), [], position.copy()
        if width > _slice_width(node, starts):
            return None
        for axis, start in starts.items():
            lines.append(f"const uint at{axis} = {position[axis]} - {start};")
            tests.append(f"at{axis} < {update.shape[axis]}u")
            within[axis] = f"min(at{axis}, {max(update.shape[axis] - 1, 0)}u)"
        given = writer.read(update, width, flat_index(within, update.shape))
        is_inside = " && ".join(tests) or "true"
    kind = value_type(operand, width)
    lines += [
        f"const {kind} kept = {writer.read(operand, width, index)};",
        f"const {kind} given = {given};",
        f"return {is_inside} ? given : kept;",
    ]
    return "\n".join(lines)


def _broadcast_at(writer: KernelWriter, tensor: Tensor, width: int, position: list[str]) -> str:
    own = position[len(position) - len(tensor.shape) :]
    strides = [
        each * (n > 1) for n, each in zip(tensor.shape, strides_of(tensor.shape), strict=True)
    ]
    index = weighted_sum(own, strides)
    if width == 1 or tensor.shape[-1:] not in ((), (1,)):
        return writer.read(tensor, width, index)
    return f"({value_type(tensor, width)})({writer.read(tensor, 1, index)})"


def _emit(writer: KernelWriter, node: Node, width: int) -> str | None:
    return updated_at(writer, node, width, coordinates("i", node.output.shape), "i")


EMITTERS: dict[str, Emitter] = dict.fromkeys((OPERATOR, *PATCHES), _emit)


def slice_kernel(writer: KernelWriter, node: Node) -> Kernel:
    (operand, update, _), starts = node.inputs, _starts(writer, node)
    position, width = coordinates("i", update.shape), _slice_width(node, starts)
    for axis, start in starts.items():
        position[axis] = f"({position[axis]} + {start})"
    return writer.finish_items(
        "slice_patch",
        update.size // width,
        update=update,
        width=width,
        kind=value_type(operand, width),
        fault=writer.pointer(FAULT),
        place=flat_index(position, operand.shape),
    )


def masked_kernel(writer: KernelWriter, node: Node) -> Kernel:
    """The lanes of a few elements of the mask divide the elements that those choose.

    Few are chosen, and a decoder has many such patches. So each takes few groups, and they run
    side by side.
    """
    (operand, update, mask), width = node.inputs, widest(_masked_run(node))
    varying = (1,) * (len(operand.shape) - len(mask.shape)) + mask.shape
    shared = tuple(whole // own for whole, own in zip(operand.shape, varying, strict=True))
    count = math.prod(shared)
    lanes = power_of_two_at_most(min(ceil_div(count, width * 2), _MOST_LANES))
    choices = math.gcd(mask.size, _MOST_CHOICES)

    def place(index: str, shape: Shape) -> str:
        extents, strides = merged_axes(shape, strides_of(operand.shape))
        return weighted_sum(coordinates(index, extents), strides)

    return writer.finish_items(
        "masked_patch",
        mask.size // choices * lanes,
        False,  # Not spread over the device.
        choices=choices,
        width=width,
        count=count,
        lanes=lanes,
        first=place("choice", varying),
        offset=place("own", shared),
        fault=writer.pointer(FAULT),
        mask=writer.read(mask, 1, "choice"),
        update=broadcast(writer, update, operand, width),
    )
