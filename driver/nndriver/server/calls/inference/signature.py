"""A model's tensors by name, and how the protocol describes them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nndriver import limits
from nndriver.errors import invalid
from nndriver.interface import TensorInfo
from nndriver.model.types import UNKNOWN, Shape
from nndriver.server.calls.inference import tensors
from nndriver.server.calls.inference.refusals import Unimplemented
from nndriver.server.models.named import NamedModel
from nndriver.v1 import inference_pb2 as pb

MAX_BATCH_SIZE = 128
"""The rows of one request. How many run together is the engine's choice."""
_IMAGE_CHANNELS = (1, 3, 4)


@dataclass(frozen=True, slots=True)
class Port:
    """An input or an output."""

    position: int
    name: str
    datatype: str
    dtype: np.dtype[Any]
    shape: Shape | None

    @property
    def extents(self) -> Shape:
        """The protocol has no way to say that a rank is unknown."""
        return (UNKNOWN,) if self.shape is None else self.shape


class Ports(dict[str, Port]):
    """The inputs or the outputs. One whose name is empty or shared goes by its position."""

    def __init__(self, kind: str, infos: Sequence[TensorInfo]) -> None:
        self._kind, uses = kind, Counter(info.name for info in infos)
        for position, info in enumerate(infos):
            name, dtype = info.name, info.dtype
            if not name or uses[name] > 1:
                name = f"{kind}_{position}"
                while uses[name] == 1:
                    name += "_"
            if dtype not in tensors.DATATYPES:
                raise Unimplemented(f"the {kind} {name!r} is {dtype}, which this protocol lacks")
            self[name] = Port(position, name, tensors.DATATYPES[dtype], dtype, info.shape)

    def __missing__(self, name: str) -> Port:
        known = ", ".join(map(repr, self)) or "none"
        raise invalid(f"the model has no {self._kind} {name[:200]!r}; it has {known}")


class Signature:
    """What requests to one model are checked against."""

    def __init__(self, model: NamedModel) -> None:
        self.inputs = Ports("input", model.cached.executable.inputs)
        self.outputs = Ports("output", model.outputs)
        self.has_batch_axis = model.has_batch_axis
        self._name, self._platform = model.name, model.platform
        self._is_stateful = model.cached.executable.is_stateful

    def metadata(self, versions: Sequence[str]) -> pb.ModelMetadataResponse:
        response = pb.ModelMetadataResponse(
            name=self._name, versions=versions, platform=self._platform
        )
        batch = (UNKNOWN,) * self.has_batch_axis
        for ports, described in ((self.inputs, response.inputs), (self.outputs, response.outputs)):
            for port in ports.values():
                described.add(
                    name=port.name, datatype=port.datatype, shape=batch + self._dims(port)
                )
        return response

    def config(self) -> pb.ModelConfig:
        config = pb.ModelConfig(name=self._name, platform=self._platform)
        config.max_batch_size = MAX_BATCH_SIZE * self.has_batch_axis
        for port in self.inputs.values():
            dims = self._dims(port)
            layout = _image_format(dims) if self.has_batch_axis else "FORMAT_NONE"
            config.input.add(name=port.name, data_type=_data_type(port), dims=dims, format=layout)
        for port in self.outputs.values():
            config.output.add(name=port.name, data_type=_data_type(port), dims=self._dims(port))
        if self._is_stateful:
            idle = min(limits.active.sequence_idle_seconds * 1e6, 2**63)
            config.sequence_batching.max_sequence_idle_microseconds = int(idle)
        return config

    def _dims(self, port: Port) -> Shape:
        return port.extents[self.has_batch_axis :]


def _data_type(port: Port) -> str:
    return "TYPE_" + port.datatype.replace("BYTES", "STRING")


def _image_format(dims: Shape) -> str:
    """Files do not state a layout, so it is told from where the channels could be."""
    if len(dims) == 3 and dims[-1] in _IMAGE_CHANNELS:
        return "FORMAT_NHWC"
    return "FORMAT_NCHW" if len(dims) == 3 and dims[0] in _IMAGE_CHANNELS else "FORMAT_NONE"
