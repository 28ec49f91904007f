"""Holds the outputs of a run against the room that the caller has for them."""

import math
from collections.abc import Sequence
from numbers import Integral

from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.model.subgraph import Operand
from nndriver.model.types import Array, Shape, is_known, shape_text


class ShortOutputError(DriverError):
    """An output is larger than its room. This has every output's shape, and whether it fitted."""

    def __init__(self, shapes: Sequence[Shape], sufficient: Sequence[bool]) -> None:
        short = (
            f"output {position} comes out as {shape_text(shape)}"
            for position, shape in enumerate(shapes)
            if not sufficient[position]
        )
        super().__init__(
            ErrorStatus.OUTPUT_INSUFFICIENT_SIZE, f"too little room: {', '.join(short)}"
        )
        self.shapes = list(shapes)
        self.sufficient = list(sufficient)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.shapes, self.sufficient)


def check_byte_counts(sizes: Sequence[int], count: int) -> None:
    require(
        isinstance(sizes, Sequence)
        and len(sizes) == count
        and all(isinstance(each, Integral) and 0 <= int(each) < 2**64 for each in sizes),
        f"output_sizes must be a list of {count} byte count(s), one for each output",
    )


def check_output_sizes(operands: Sequence[Operand], sizes: Sequence[int]) -> None:
    """As in the HAL, a wrong size for an output of a stated shape is a fault of the request."""
    check_byte_counts(sizes, len(operands))
    for position, (operand, size) in enumerate(zip(operands, sizes, strict=True)):
        dtype = operand.type.dtype
        require(dtype.kind != "O", f"output {position} holds strings, which have no size")
        if is_known(operand.shape):
            wanted = math.prod(operand.shape) * dtype.itemsize
            require(size == wanted, f"output {position} takes {wanted} bytes, not {size}")


def check_room(outputs: Sequence[Array], sizes: Sequence[int]) -> None:
    sufficient = [bool(each.nbytes <= size) for each, size in zip(outputs, sizes, strict=True)]
    if not all(sufficient):
        raise ShortOutputError([each.shape for each in outputs], sufficient)
