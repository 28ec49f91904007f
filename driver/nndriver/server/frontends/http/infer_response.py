"""Writes the body of an inference response."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import rapidjson

from nndriver.errors import located
from nndriver.model.types import Array, Shape
from nndriver.server.frontends.http import json_tensors
from nndriver.server.frontends.http.infer_request import OutputForms
from nndriver.v1 import inference_pb2 as pb


class _JsonOutput(NamedTuple):
    position: int
    name: str
    datatype: str
    shape: Shape


class _Template(NamedTuple):
    """All of a response that stays the same from call to call."""

    pieces: list[bytes | _JsonOutput]
    """The JSON after its opening brace, with a gap for the data of each output that it holds."""
    binary: list[int]
    """The positions of the outputs that follow it."""


def write(
    forms: OutputForms, request_id: str, response: bytes, outputs: Sequence[Array]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary data follows."""
    template = _template(forms, response, *map(len, outputs))
    pieces: list[Any] = [b'{"id":%b,' % _dumps(request_id) if request_id else b"{"]
    for piece in template.pieces:
        if isinstance(piece, _JsonOutput):
            with located(f"output {piece.name!r}"):
                piece = json_tensors.to_json(outputs[piece.position], piece.datatype, piece.shape)
        pieces.append(piece)
    json_length = sum(map(len, pieces)) if template.binary else None
    return b"".join(pieces + [outputs[each] for each in template.binary]), json_length


@lru_cache(maxsize=256)
def _template(forms: OutputForms, message: bytes, *sizes: int) -> _Template:
    response = pb.ModelInferResponse.FromString(message)
    start = {"model_name": response.model_name, "model_version": response.model_version}
    pieces: list[bytes | _JsonOutput] = []
    text, binary = _dumps(start)[1:-1] + b',"outputs":[', []
    for position, (tensor, size) in enumerate(zip(response.outputs, sizes, strict=True)):
        name, datatype, shape = tensor.name, tensor.datatype, tuple(tensor.shape)
        text += b"," * bool(position)
        text += _dumps({"name": name, "datatype": datatype, "shape": shape})[:-1]
        if name in forms.shared:
            text += b"}"  # Where there are parameters, Triton's C++ client expects binary data.
        elif forms.is_all_binary or name in forms.binary:
            text += b',"parameters":{"binary_data_size":%d}}' % size
            binary.append(position)
        else:
            pieces += text + b',"data":', _JsonOutput(position, name, datatype, shape)
            text = b"}"
    return _Template([*pieces, text + b"]}"], binary)


def _dumps(value: object) -> bytes:
    return rapidjson.dumps(value).encode()
