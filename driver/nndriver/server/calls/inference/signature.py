"""A model's tensors by name: what requests are read against, and responses are written from."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nndriver import limits
from nndriver.errors import DriverError, invalid, located, require
from nndriver.interface import TensorInfo
from nndriver.model.structure import check_size
from nndriver.model.types import UNKNOWN, Array, Shape, fits, shape_text
from nndriver.server.calls.inference import parameters, tensors
from nndriver.server.calls.inference.refusals import Unimplemented
from nndriver.v1 import inference_pb2 as pb


@dataclass(frozen=True, slots=True)
class Port:
    position: int
    name: str
    datatype: str
    dtype: np.dtype[Any]
    shape: Shape | None

    @property
    def extents(self) -> Shape:
        """The protocol has no way to say that a rank is unknown."""
        return (UNKNOWN,) if self.shape is None else self.shape


Wanted = Sequence[tuple[Port, int]]
"""Outputs, each with how many of its best classes to give in its place, or 0."""


class Signature:
    def __init__(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self.inputs = _ports("input", inputs)
        self.outputs = _ports("output", outputs)
        self._all_outputs = [(port, 0) for port in self.outputs.values()]

    def read_inputs(
        self, request: pb.ModelInferRequest, raw: Sequence[tensors.Raw]
    ) -> list[Array | None]:
        """In the model's order."""
        given = request.inputs
        if raw and len(raw) != len(given):
            raise invalid(f"{len(given)} input(s) came with {len(raw)} raw_input_contents")
        arrays: list[Array | None] = [None] * len(self.inputs)
        size = 0
        for index, tensor in enumerate(given):
            port = self.inputs.get(tensor.name) or _no_such("input", tensor.name, self.inputs)
            if tensor.parameters:
                parameters.check_known(tensor.parameters)
            try:
                require(arrays[port.position] is None, "it is given twice")
                shape = _checked_shape(tensor, port)
                size += math.prod(shape) * port.dtype.itemsize
                if port.dtype.hasobject:
                    size += len(raw[index]) if raw else tensor.contents.ByteSize()
                limits.check("request_bytes", size, "the inputs")
                if not raw:
                    array = tensors.from_contents(tensor.contents, port.dtype, shape)
                elif tensor.HasField("contents") and tensor.contents.ListFields():
                    raise invalid("it has contents, which cannot go with raw_input_contents")
                else:
                    array = tensors.from_raw(raw[index], port.dtype, shape)
            except DriverError:
                with located(f"input {port.name!r}"):
                    raise
            arrays[port.position] = array
        if len(given) < len(arrays):
            missing = (name for name, port in self.inputs.items() if arrays[port.position] is None)
            raise invalid(f"the request lacks the input(s) {', '.join(map(repr, missing))}")
        return arrays

    def wanted_outputs(self, request: pb.ModelInferRequest) -> Wanted:
        if not request.outputs:
            return self._all_outputs
        wanted: dict[str, tuple[Port, int]] = {}
        for tensor in request.outputs:
            name, classes = tensor.name, 0
            port = self.outputs.get(name) or _no_such("output", name, self.outputs)
            if name in wanted:
                raise invalid(f"the output {name!r} is asked for twice")
            if tensor.parameters:
                parameters.check_known(tensor.parameters, "classification")
                classes = parameters.amount(tensor.parameters, "classification")
                if classes and port.dtype.kind not in "fiu":
                    raise invalid(f"the output {name!r} is {port.datatype}, which has no classes")
            wanted[name] = port, classes
        return [*wanted.values()]


def _ports(kind: str, infos: Sequence[TensorInfo]) -> dict[str, Port]:
    """A tensor whose name is empty or shared goes by its position."""
    uses, ports = Counter(info.name for info in infos), {}
    for position, info in enumerate(infos):
        name = info.name
        if not name or uses[name] > 1:
            name = f"{kind}_{position}"
            while uses[name] == 1:
                name += "_"
        if info.dtype not in tensors.DATATYPES:
            raise Unimplemented(f"the {kind} {name!r} is {info.dtype}, which this protocol lacks")
        ports[name] = Port(position, name, tensors.DATATYPES[info.dtype], info.dtype, info.shape)
    return ports


def _no_such(kind: str, name: str, ports: dict[str, Port]) -> Port:
    known = ", ".join(map(repr, ports)) or "none"
    raise invalid(f"the model has no {kind} {name[:200]!r}; it has {known}")


def _checked_shape(tensor: pb.ModelInferRequest.InferInputTensor, port: Port) -> Shape:
    if tensor.datatype != port.datatype:
        raise invalid(f"it must be {port.datatype}, not {tensor.datatype!r}")
    shape = tuple(tensor.shape[:])
    if shape == port.shape and UNKNOWN not in shape:
        return shape
    require(min(shape, default=0) >= 0, "its shape has a negative extent")
    check_size(shape, port.dtype.itemsize)
    # Triton has no scalars, so its clients send one element.
    if not fits(shape, port.shape) and (shape, port.shape) != ((1,), ()):
        raise invalid(f"it must have shape {shape_text(port.shape)}, not {shape_text(shape)}")
    return shape
