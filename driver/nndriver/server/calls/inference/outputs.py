"""The outputs that a request asks for, and in what form and place it wants each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nndriver.errors import DriverError, invalid, require
from nndriver.model.types import Array, Shape
from nndriver.server.calls.inference import parameters, tensors
from nndriver.server.calls.inference.classification import top_classes
from nndriver.server.calls.inference.refusals import at_tensor
from nndriver.server.calls.inference.regions import REGION, Place, Regions
from nndriver.server.calls.inference.signature import Port, Signature
from nndriver.server.calls.preparation import Caller
from nndriver.server.models.named import NamedModel
from nndriver.transport import wire
from nndriver.v1 import inference_pb2 as pb

Answer = tuple[bytes, list[Array]]
"""A serialized ModelInferResponse without `id` and `raw_output_contents`, and those as flat uint8.

An output that went to a region has no bytes here.
"""

_NO_BYTES = np.empty(0, np.uint8)


class _Wanted(NamedTuple):
    port: Port
    classes: int = 0
    """How many of its best classes to give in its place."""
    place: Place | None = None


class Outputs:
    """Makes answers of the engine's outputs. It keeps the last message, to give it again."""

    def __init__(
        self,
        model: NamedModel,
        signature: Signature,
        request: pb.ModelInferRequest,
        regions: Regions,
        caller: Caller,
    ) -> None:
        wanted: dict[str, _Wanted] = {}
        for tensor in request.outputs:
            port = signature.outputs[tensor.name]
            if port.name in wanted:
                raise invalid(f"the output {port.name!r} is asked for twice")
            try:
                wanted[port.name] = _wanted(port, tensor.parameters, regions, caller)
            except DriverError as error:
                raise at_tensor(error, "output", port.name) from None
        self._model = model
        self._wanted = [*wanted.values()] or [*map(_Wanted, signature.outputs.values())]
        self.regions = [each.place.region for each in wanted.values() if each.place]
        self._last: tuple[list[Shape], bytes] | None = None

    def deliver(self, outputs: Sequence[Array]) -> Answer:
        """While the outputs keep their shapes the message is the same object."""
        shapes, contents = [], []
        for port, classes, place in self._wanted:
            array = outputs[port.position]
            if classes:
                array = top_classes(self._model, port, array, classes)
            content = tensors.to_raw(array)
            if place:
                try:
                    place.write(content)
                except DriverError as error:
                    raise at_tensor(error, "output", port.name) from None
            shapes.append(array.shape)
            contents.append(_NO_BYTES if place else content)
        last = self._last
        if last is None or last[0] != shapes:
            wire.check_fits_message(contents)
            last = self._last = shapes, self._message(shapes)
        return last[1], contents

    def _message(self, shapes: list[Shape]) -> bytes:
        model = self._model
        response = pb.ModelInferResponse(model_name=model.name, model_version=model.version)
        for (port, classes, _), shape in zip(self._wanted, shapes, strict=True):
            datatype = "BYTES" if classes else port.datatype
            response.outputs.add(name=port.name, datatype=datatype, shape=shape)
        return response.SerializeToString()


def _wanted(port: Port, given: parameters.Parameters, regions: Regions, caller: Caller) -> _Wanted:
    if not given:
        return _Wanted(port)
    classes, place = parameters.amount(given, "classification"), regions.place(given, caller)
    if classes:
        require(port.dtype.kind in "fiu", f"it is {port.datatype}, which has no classes")
        require(place is None, f"it cannot have both a {REGION} and classification")
    return _Wanted(port, classes, place)
