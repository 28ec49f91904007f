"""The inputs of a request: checked against the model, and found wherever they lie."""

import math
from collections.abc import Sequence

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


class Inputs:
    """Each is typed in the message, raw beside it, or in a region."""

    def __init__(
        self,
        signature: Signature,
        request: pb.ModelInferRequest,
        raw: Sequence[tensors.Raw],
        regions: Regions,
        caller: Caller,
    ) -> None:
        self.arrays: list[Array | None] = [None] * len(signature.inputs)
        """In the model's order. Raw ones are views, and `read` fills in the `copied` ones."""
        self.copied: list[tuple[Port, Shape, Place | tensors.Raw]] = []
        """Strings and those in regions, of which there can be no view."""
        self.regions: list[Region] = []
        self.size = 0
        given, shapes, contents = request.inputs, dict[str, Shape](), iter(raw)
        if raw and len(raw) != (count := sum([REGION not in each.parameters for each in given])):
            raise invalid(f"{count} input(s) came with {len(raw)} raw_input_contents")
        for tensor in given:
            port = signature.inputs[tensor.name]
            try:
                require(port.name not in shapes, "it is given twice")
                shape = shapes[port.name] = _checked_shape(tensor, port, signature.has_batch_axis)
                place = regions.place(tensor.parameters, caller) if tensor.parameters else None
                self._add(tensor, port, shape, place or next(contents, None))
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

    def read(self) -> list[Array | None]:
        """All of them, as they are now."""
        arrays = self.arrays.copy()
        if self.regions:
            budget.check_room(self.size, "the inputs")
        for port, shape, source in self.copied:
            try:
                content = source.read() if isinstance(source, Place) else source
                arrays[port.position] = tensors.from_raw(content, port.dtype, shape)
            except DriverError as error:
                raise at_tensor(error, "input", port.name) from None
        return arrays

    def _add(
        self,
        tensor: pb.ModelInferRequest.InferInputTensor,
        port: Port,
        shape: Shape,
        source: Place | tensors.Raw | None,
    ) -> None:
        dtype = port.dtype
        self.size += math.prod(shape) * dtype.itemsize
        if dtype.hasobject and source is None:
            self.size += tensor.contents.ByteSize()
        elif dtype.hasobject and source is not None:
            self.size += source.size if isinstance(source, Place) else len(source)
        limits.check("request_bytes", self.size, "the inputs")
        if source is None:
            self.arrays[port.position] = tensors.from_contents(tensor.contents, dtype, shape)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise invalid("it has contents, which cannot go with raw_input_contents or a region")
        elif isinstance(source, Place):
            tensors.check_length(source.size, dtype, shape)
            self.copied.append((port, shape, source))
            self.regions.append(source.region)
        elif dtype.hasobject:
            self.copied.append((port, shape, source))
        else:
            self.arrays[port.position] = tensors.from_raw(source, dtype, shape)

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
