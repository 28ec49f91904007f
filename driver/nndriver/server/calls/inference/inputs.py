"""The inputs of a request: checked against the model, and found wherever they lie."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nndriver import budget, limits
from nndriver.errors import DriverError, invalid, require
from nndriver.model.structure import check_size
from nndriver.model.types import UNKNOWN, Array, Shape, fits, shape_text
from nndriver.server.calls.inference import tensors
from nndriver.server.calls.inference.refusals import at_tensor
from nndriver.server.calls.inference.regions import REGION, Place, Region, Regions
from nndriver.server.calls.inference.signature import MAX_BATCH_SIZE, Port, Signature
from nndriver.server.calls.preparation import Caller
from nndriver.v1 import inference_pb2 as pb

Views = list[Any]
"""One run's inputs in the model's order. Raw strings are still bytes, and those in regions None."""


class Inputs:
    """Each is typed in the message, raw beside it, or in a region. It keeps no raw one's bytes."""

    def __init__(
        self,
        signature: Signature,
        request: pb.ModelInferRequest,
        raw_sizes: Sequence[int],
        regions: Regions,
        caller: Caller,
    ) -> None:
        self._typed: list[Array | None] = [None] * len(signature.inputs)
        self._raw: list[tuple[Port, Shape]] = []
        self.copied: list[tuple[Port, Shape, Place | None]] = []
        """Those in regions, and raw strings, of which there can be no view."""
        self.regions: list[Region] = []
        self.size = 0
        given, shapes, sizes = request.inputs, dict[str, Shape](), iter(raw_sizes)
        count = sum([REGION not in each.parameters for each in given])
        if raw_sizes and len(raw_sizes) != count:
            raise invalid(f"{count} input(s) came with {len(raw_sizes)} raw_input_contents")
        for tensor in given:
            port = signature.inputs[tensor.name]
            try:
                require(port.name not in shapes, "it is given twice")
                shape = shapes[port.name] = _checked_shape(tensor, port, signature.has_batch_axis)
                place = regions.place(tensor.parameters, caller) if tensor.parameters else None
                self._add(tensor, port, shape, place, place.size if place else next(sizes, None))
            except DriverError as error:
                raise at_tensor(error, "input", port.name) from None
        if len(shapes) < len(signature.inputs):
            missing = (name for name in signature.inputs if name not in shapes)
            raise invalid(f"the request lacks the input(s) {', '.join(map(repr, missing))}")
        self.batch_size = 1
        self.is_split = False
        """The model takes one row at a time, and the request has more."""
        if signature.has_batch_axis:
            self._count_rows(signature, shapes)

    def views(self, raw: Sequence[tensors.Raw]) -> Views:
        """`raw` has the sizes that were checked."""
        views: Views = self._typed.copy()
        for (port, shape), content in zip(self._raw, raw, strict=True):
            dtype = port.dtype
            views[port.position] = content if dtype.hasobject else np.ndarray(shape, dtype, content)
        return views

    def read(self, views: Views) -> list[Array | None]:
        """All of them, as they are now."""
        arrays = views.copy()
        if self.regions:
            budget.check_room(self.size, "the inputs")
        for port, shape, place in self.copied:
            try:
                content = place.read() if place else views[port.position]
                arrays[port.position] = tensors.from_raw(content, port.dtype, shape)
            except DriverError as error:
                raise at_tensor(error, "input", port.name) from None
        return arrays

    def _add(
        self,
        tensor: pb.ModelInferRequest.InferInputTensor,
        port: Port,
        shape: Shape,
        place: Place | None,
        raw_size: int | None,
    ) -> None:
        dtype = port.dtype
        self.size += math.prod(shape) * dtype.itemsize
        if dtype.hasobject:
            self.size += tensor.contents.ByteSize() if raw_size is None else raw_size
        limits.check("request_bytes", self.size, "the inputs")
        if raw_size is None:
            self._typed[port.position] = tensors.from_contents(tensor.contents, dtype, shape)
            return
        if tensor.HasField("contents") and tensor.contents.ListFields():
            raise invalid("it has contents, which cannot go with raw_input_contents or a region")
        tensors.check_length(raw_size, dtype, shape)
        if place:
            self.regions.append(place.region)
        else:
            self._raw.append((port, shape))
        if place or dtype.hasobject:
            self.copied.append((port, shape, place))

    def _count_rows(self, signature: Signature, shapes: dict[str, Shape]) -> None:
        """A model whose first axis is free takes the rows as they come."""
        counts = {shape[0] for shape in shapes.values()}
        self.batch_size = max(counts)
        if counts == {1} or all(fits(shapes[x.name], x.shape) for x in signature.inputs.values()):
            return
        require(len(counts) == 1, f"the inputs' batch sizes differ: {sorted(counts)}")
        require(
            0 < self.batch_size <= MAX_BATCH_SIZE,
            f"the batch size must be from 1 to {MAX_BATCH_SIZE}, not {self.batch_size}",
        )
        self.is_split = True


def _checked_shape(
    tensor: pb.ModelInferRequest.InferInputTensor, port: Port, has_batch_axis: bool
) -> Shape:
    if tensor.datatype != port.datatype:
        raise invalid(f"it must be {port.datatype}, not {tensor.datatype!r:.200}")
    shape = tuple(tensor.shape[:])
    if shape == port.shape and UNKNOWN not in shape:
        return shape
    require(min(shape, default=0) >= 0, "its shape has a negative extent")
    check_size(shape, port.dtype.itemsize)
    wanted = (UNKNOWN, *port.extents[1:]) if has_batch_axis else port.shape
    # Triton has no scalars, so its clients send one element.
    if not fits(shape, wanted) and (shape, wanted) != ((1,), ()):
        raise invalid(f"it must have shape {shape_text(wanted)}, not {shape_text(shape)}")
    return shape
