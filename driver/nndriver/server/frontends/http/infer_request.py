"""Translates the body of an inference request into the protocol's message and raw tensors."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from nndriver.errors import invalid, located, require
from nndriver.server.frontends.http import json_tensors
from nndriver.server.frontends.json_documents import checked, field, parse_object, size_field
from nndriver.v1 import inference_pb2 as pb

HEADER_LENGTH = "Inference-Header-Content-Length"

_CACHED_HEADER_BYTES = 2**12
_MAX_RANK = 64  # NumPy's.
_MAX_ENTRIES = 2**16
# Triton's clients put the id first. The rest of the header is the same from call to call.
_LEADING_ID = re.compile(rb'\{\s*"id"\s*:\s*"([ !#-\[\]-~]*)"\s*,(?=\s*")')


class OutputForms(NamedTuple):
    """How outputs travel, by name. The others are JSON."""

    is_all_binary: bool
    """Apart from those in shared memory."""
    binary: frozenset[str] = frozenset()
    shared: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Header:
    """The JSON part of a request."""

    message: bytes
    """A serialized ModelInferRequest."""
    id: str | None
    contents: tuple[bytes | int, ...]
    """For each input outside shared memory: its data from the JSON, or its size after the JSON."""
    outputs: OutputForms


Parsed = tuple[Header, str, list[bytes | memoryview]]
"""The header, the request's id, and the raw inputs."""


def header_length(stated: str | None, body_length: int) -> int:
    if stated is None:
        return body_length
    if not (stated.isascii() and stated.isdecimal() and len(stated) < 20):
        raise invalid(f"{HEADER_LENGTH} must be a number, not {stated[:40]!r}")
    if (length := int(stated)) > body_length:
        raise invalid(f"{HEADER_LENGTH} is {length}, but the body has {body_length} bytes")
    return length


def parse(model: str, version: str, body: bytes, json_length: int) -> Parsed:
    """Binary inputs are views of the body."""
    view, request_id = memoryview(body), ""
    if json_length > _CACHED_HEADER_BYTES:
        header = _translate(model, version, view[:json_length])
    elif leading := _LEADING_ID.match(body, 0, json_length):
        request_id = leading[1].decode()
        header = _translate_once(model, version, b"{" + body[leading.end() : json_length])
    else:
        header = _translate_once(model, version, body[:json_length])
    inputs: list[bytes | memoryview] = []
    end = json_length
    for each in header.contents:
        inputs.append(view[end : (end := end + each)] if isinstance(each, int) else each)
    if end != len(body):
        raise invalid(
            f"the inputs' binary_data_size adds up to {end - json_length} bytes, but "
            f"{len(body) - json_length} follow the JSON, whose length {HEADER_LENGTH} gives"
        )
    return header, request_id if header.id is None else header.id, inputs


def parse_raw(metadata: pb.ModelMetadataResponse, version: str, body: bytes) -> Parsed:
    """Of a request with no JSON at all, whose body is the model's only input."""
    require(len(metadata.inputs) == 1, "a request without JSON needs a model with one input")
    (tensor,) = metadata.inputs
    shape, dtype = [*tensor.shape], json_tensors.DTYPES[tensor.datatype]
    if dtype.hasobject:
        shape, body = [1], len(body).to_bytes(4, "little") + body
    elif -1 in shape:
        if shape[0] == -1 and shape.count(-1) > 1:
            shape[0] = 1  # A batch of one, as in Triton.
        require(shape.count(-1) == 1, "the input has several free extents, so state its shape")
        step = -math.prod(shape) * dtype.itemsize
        shape[shape.index(-1)] = len(body) // max(step, 1)
    message = pb.ModelInferRequest(model_name=metadata.name, model_version=version)
    message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=shape)
    forms = OutputForms(is_all_binary=True)
    return Header(message.SerializeToString(), None, (len(body),), forms), "", [body]


def _translate(model: str, version: str, text: bytes | memoryview) -> Header:
    document = parse_object(text)
    message = pb.ModelInferRequest(model_name=model, model_version=version)
    parameters = field(document, "parameters", dict, {})
    is_binary = field(parameters, "binary_data_output", bool, False)
    _copy_parameters(parameters, message.parameters)
    contents, binary = [], set()
    for given in _objects(field(document, "inputs", list), "inputs"):
        tensor = message.inputs.add(name=field(given, "name", str))
        with located(f"input {tensor.name[:200]!r}"):
            if (content := _translate_input(given, tensor)) is not None:
                contents.append(content)
    for given in _objects(field(document, "outputs", list, []), "outputs"):
        output = message.outputs.add(name=field(given, "name", str))
        with located(f"output {output.name[:200]!r}"):
            parameters = field(given, "parameters", dict, {})
            if field(parameters, "binary_data", bool, is_binary):
                binary.add(output.name)
            _copy_parameters(parameters, output.parameters)
    request_id = field(document, "id", str, "") if "id" in document else None
    shared = frozenset(x.name for x in message.outputs if "shared_memory_region" in x.parameters)
    is_all_binary = len(binary | shared) == len(message.outputs) if message.outputs else is_binary
    forms = OutputForms(is_all_binary, frozenset(binary), shared)
    return Header(message.SerializeToString(), request_id, tuple(contents), forms)


_translate_once = lru_cache(maxsize=256)(_translate)


def _translate_input(
    given: dict[str, Any], tensor: pb.ModelInferRequest.InferInputTensor
) -> bytes | int | None:
    """Fills in `tensor`. Gives its entry in `Header.contents`, or None for shared memory."""
    tensor.datatype = field(given, "datatype", str)
    shape = field(given, "shape", list)
    require(
        len(shape) <= _MAX_RANK and all(type(each) is int and 0 <= each < 2**63 for each in shape),
        f"'shape' must be at most {_MAX_RANK} integers of 0 or more",
    )
    tensor.shape.extend(shape)
    parameters = field(given, "parameters", dict, {})
    _copy_parameters(parameters, tensor.parameters)
    has_data, is_binary = given.get("data") is not None, "binary_data_size" in parameters
    require(
        has_data + is_binary + ("shared_memory_region" in parameters) == 1,
        "it needs exactly one of 'data', and the parameters 'binary_data_size' "
        "and 'shared_memory_region'",
    )
    if has_data:
        return json_tensors.to_raw(given["data"], tensor.datatype, tuple(shape))
    return size_field(parameters, "binary_data_size") if is_binary else None


def _objects(entries: list[Any], key: str) -> list[dict[str, Any]]:
    require(len(entries) <= _MAX_ENTRIES, f"{key!r} has more than {_MAX_ENTRIES} entries")
    return [checked(each, dict, f"each of {key!r}") for each in entries]


def _copy_parameters(given: dict[str, Any], parameters: Any) -> None:
    """All but those of the binary extension, which concern only this front end."""
    require(len(given) <= _MAX_ENTRIES, f"there are more than {_MAX_ENTRIES} parameters")
    for key, value in given.items():
        if key in ("binary_data", "binary_data_size", "binary_data_output"):
            continue
        if isinstance(value, bool):
            parameters[key].bool_param = value
        elif isinstance(value, int) and -(2**63) <= value < 2**63:
            parameters[key].int64_param = value
        elif isinstance(value, int) and 0 < value < 2**64:
            parameters[key].uint64_param = value
        elif isinstance(value, float):
            parameters[key].double_param = value
        elif isinstance(value, str):
            parameters[key].string_param = value
        else:
            raise invalid(
                f"the parameter {key[:200]!r} must be a string, a boolean or a number of 64 bits"
            )
