"""Writes the body of an inference response."""

from collections.abc import Sequence
from typing import Any

import rapidjson

from nndriver.errors import located
from nndriver.model.types import Array
from nndriver.server.frontends.http import json_tensors
from nndriver.server.frontends.http.infer_request import Header
from nndriver.v1 import inference_pb2 as pb


def write(
    header: Header, request_id: str, response: pb.ModelInferResponse, outputs: Sequence[Array]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary data follows."""
    texts: list[bytes] = []
    binary: list[Any] = []
    for tensor, raw in zip(response.outputs, outputs, strict=True):
        entry: dict[str, Any] = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.shape[:],
        }
        if tensor.name in header.shared_outputs:
            texts.append(_dumps(entry | {"parameters": _values(tensor.parameters)}))
        elif header.binary_outputs.get(tensor.name, header.is_binary_by_default):
            entry["parameters"] = {"binary_data_size": raw.nbytes}
            texts.append(_dumps(entry))
            binary.append(raw)
        else:
            with located(f"output {tensor.name!r}"):
                data = json_tensors.to_json(raw, tensor.datatype, tuple(tensor.shape))
            texts.append(b'%b,"data":%b}' % (_dumps(entry)[:-1], data))
    document: dict[str, Any] = {"id": request_id} if request_id else {}
    document["model_name"], document["model_version"] = response.model_name, response.model_version
    if response.parameters:
        document["parameters"] = _values(response.parameters)
    text = b'%b,"outputs":[%b]}' % (_dumps(document)[:-1], b",".join(texts))
    return b"".join([text, *binary]), len(text) if binary else None


def _dumps(document: dict[str, Any]) -> bytes:
    return rapidjson.dumps(document).encode()


def _values(parameters: Any) -> dict[str, Any]:
    return {key: value for key, each in parameters.items() for _, value in each.ListFields()}
