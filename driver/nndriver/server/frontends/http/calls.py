"""Answers each call of the protocol, from a request's body, through `InferenceService`."""

from http import HTTPStatus
from typing import Any

import rapidjson
from aiohttp import hdrs, web

from nndriver.server.calls.inference.service import UNARY_METHODS, InferenceService
from nndriver.server.calls.preparation import Caller
from nndriver.server.frontends.http import bodies, infer_request, infer_response
from nndriver.server.frontends.http.infer_request import HEADER_LENGTH
from nndriver.server.frontends.http.offloading import offload
from nndriver.server.frontends.http.routes import Route
from nndriver.server.frontends.json_documents import field, parse_object, size_field, to_document
from nndriver.server.monitoring import metrics
from nndriver.v1 import inference_pb2 as pb

_JSON, _BINARY = "application/json", "application/octet-stream"
_CHECKS = {"ServerLive": "live", "ServerReady": "ready", "ModelReady": "ready"}
"""These answer with their status. Each has the field that decides it."""
_LISTS = {"RepositoryIndex": "models", "SystemSharedMemoryStatus": "regions"}
"""These answer with an array. Each has the field that it comes from."""
_JSON_COST = 256  # Writing a byte as JSON takes about this many times as long as copying it.


async def infer(
    service: InferenceService, route: Route, request: web.BaseRequest, caller: Caller
) -> web.Response:
    name, version = route.fields["name"], route.fields["version"]
    stated = request.headers.get(HEADER_LENGTH)
    with metrics.counting_refusals():
        body = await bodies.read_body(request, caller.client)
        length = infer_request.header_length(stated, len(body))
        if length or stated is None:
            parsed = await offload(length, infer_request.parse, name, version, body, length)
        else:
            asked = pb.ModelMetadataRequest(name=name, version=version)
            metadata = await service.ModelMetadata(asked, caller)
            parsed = infer_request.parse_raw(metadata, version, body)
    header, request_id, inputs = parsed
    del body  # Unless the inputs are views of it, it need not last through the run.
    response, outputs = await service.infer(header.message, inputs, caller)
    size = sum(map(len, outputs)) // (_JSON_COST if header.outputs.is_all_binary else 1)
    body, json_length = await offload(
        size, infer_response.write, header.outputs, request_id, response, outputs
    )
    headers: dict[str, str] = {hdrs.CONTENT_TYPE: _JSON}
    if json_length is not None:
        headers = {hdrs.CONTENT_TYPE: _BINARY, HEADER_LENGTH: str(json_length)}
    if encoding := bodies.accepted_encoding(request.headers.get(hdrs.ACCEPT_ENCODING, "")):
        body = await offload(len(body), bodies.compress, body, encoding)
        headers[hdrs.CONTENT_ENCODING] = encoding
    return web.Response(body=body, headers=headers)


async def call(
    service: InferenceService, route: Route, request: web.BaseRequest, caller: Caller
) -> web.Response:
    """Any but an inference."""
    name = route.call
    fields: dict[str, Any] = {**route.fields}
    if request.method == hdrs.METH_POST:
        body = await bodies.read_body(request, caller.client)
        fields |= await offload(len(body), _fields_in_body, name, body)
    response = await getattr(service, name)(UNARY_METHODS[name](**fields), caller)
    document: Any = to_document(response, with_unset=name == "ModelStatistics")
    status = HTTPStatus.OK
    if name in _CHECKS and not document[_CHECKS[name]]:
        status = HTTPStatus.BAD_REQUEST  # The protocol says "false" with a 4xx.
    elif name == "ServerMetadata":
        document["extensions"] = sorted({*document["extensions"], "binary_tensor_data"})
    elif name == "ModelConfig":
        document = document["config"]
    elif name in _LISTS:
        listed = document[_LISTS[name]]
        document = [*listed.values()] if isinstance(listed, dict) else listed
    return web.Response(body=rapidjson.dumps(document).encode(), status=status, content_type=_JSON)


def _fields_in_body(name: str, body: bytes) -> dict[str, Any]:
    document = parse_object(body or b"{}")
    if name == "RepositoryIndex":
        return {"ready": field(document, "ready", bool, False)}
    if name == "SystemSharedMemoryRegister":
        return {
            "key": field(document, "key", str),
            "offset": size_field(document, "offset", 0),
            "byte_size": size_field(document, "byte_size"),
        }
    return {}
