"""Operation lists: one schema, `model.proto`, serves both JSON files and the wire."""

import re
from collections.abc import Mapping
from enum import Enum
from typing import Any, TypeVar

from google.protobuf import json_format

from nndriver import limits
from nndriver.budget import Charge
from nndriver.errors import invalid, located, require
from nndriver.model.extent import Extent
from nndriver.model.subgraph import ChannelQuantization, Operand, Operation, Subgraph
from nndriver.model.types import UNKNOWN, Lifetime, OperandType, Shape
from nndriver.v1 import model_pb2

FORMAT_VERSION = 1
_REFERENCE_BYTES = 128

_Member = TypeVar("_Member", bound=Enum)


def parse_json_form(document: Mapping[str, Any]) -> model_pb2.OperationList:
    require(
        isinstance(document, Mapping) and "main" in document,
        'not an operation list: expected an object with the key "main"',
    )
    try:
        return json_format.ParseDict(
            dict(document), model_pb2.OperationList(), ignore_unknown_fields=True
        )
    except (json_format.ParseError, TypeError, ValueError, OverflowError, SystemError) as error:
        cause = re.sub(r"Failed to parse (\w+) field: ", r"\1: ", str(error)).rstrip(".")
        raise invalid(f"not a valid operation list: {cause}") from None


def read_subgraphs(message: model_pb2.OperationList, charge: Charge) -> list[Subgraph]:
    """The main subgraph, then the referenced ones."""
    require(
        not message.HasField("format_version") or message.format_version == FORMAT_VERSION,
        f"the operation list has format version {message.format_version}, "
        f"and this nndriver reads version {FORMAT_VERSION}",
    )
    limits.check("subgraphs", 1 + len(message.referenced), "the model's subgraphs")
    parts = message.main, *message.referenced
    operations = sum(len(part.operations) for part in parts)
    extent = Extent(operations, sum(len(part.operands) for part in parts), len(parts))
    extent.check()
    charge.add(extent.nbytes, "the model")
    return [_read_subgraph(part, message.extended, charge) for part in parts]


def _read_subgraph(message: model_pb2.Subgraph, extended: bool, charge: Charge) -> Subgraph:
    operands = []
    for index, operand in enumerate(message.operands):
        with located(f"operand {index}"):
            operands.append(_read_operand(operand, extended))
            charge.add(2 * len(operands[-1].data), "its data")  # The message keeps a copy.
    references = sum(len(each.inputs) + len(each.outputs) for each in message.operations)
    charge.add(references * _REFERENCE_BYTES, "the operands of its operations")
    operations = [
        Operation(operation.type, tuple(operation.inputs), tuple(operation.outputs))
        for operation in message.operations
    ]
    return Subgraph(
        tuple(operands), tuple(operations), tuple(message.inputs), tuple(message.outputs)
    )


def _read_operand(message: model_pb2.Operand, extended: bool) -> Operand:
    kind = _member(OperandType, message.type, "type")
    lifetime = _member(Lifetime, message.lifetime, "lifetime")
    channels = None
    if message.HasField("channel_quant"):
        channels = ChannelQuantization(
            tuple(message.channel_quant.scales), message.channel_quant.channel_dim
        )
    return Operand(
        kind,
        _read_shape(message, kind, extended),
        lifetime,
        message.scale,
        message.zero_point,
        channels,
        message.data if lifetime.has_data else b"",
        message.name,
    )


def _read_shape(message: model_pb2.Operand, kind: OperandType, extended: bool) -> Shape | None:
    if message.HasField("shape"):
        require(extended, '"shape" needs "extended": true; the HAL\'s key is "dimensions"')
        return tuple(message.shape.extents)
    if kind.is_tensor and not message.dimensions:
        return None
    return tuple(extent or UNKNOWN for extent in message.dimensions)


def _member(enum: type[_Member], name: str, key: str) -> _Member:
    require(name, f'"{key}" is missing')
    require(name in enum.__members__, f"unknown {key} {name!r}")
    return enum[name]


def without_sample_data(message: model_pb2.OperationList) -> model_pb2.OperationList:
    """Clears the inputs and expected outputs that a test case carries, which need not travel."""
    kept = {lifetime.name for lifetime in Lifetime if lifetime.has_data}
    for operand in message.main.operands:
        if operand.lifetime not in kept:
            operand.ClearField("data")
    return message
