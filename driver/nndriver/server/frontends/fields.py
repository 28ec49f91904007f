"""Takes tensors' bytes out of serialized messages, and puts them in, without copying them.

Protocol Buffers would copy each tensor once to parse it and once more to read it. Only the framing
of fields is read here. Its parser still checks all the rest.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from nndriver.model.types import Array
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.inference_pb2 import ModelInferRequest, ModelInferResponse

Part = bytes | memoryview

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_MOST_FIELDS = 4096  # A longer message is quicker in the native parser.
_MOST_VARINT_BYTES = 10

# Fields that refer to memory or to a model, beside the request's own tensors.
_NOT_PLAIN = (
    pb.ExecuteRequest.OUTPUT_PLACE_FIELD_NUMBER,
    pb.ExecuteRequest.REQUEST_FIELD_NUMBER,
    pb.ExecuteRequest.EXECUTION_FIELD_NUMBER,
    pb.ExecuteRequest.CONTENTS_FIELD_NUMBER,
    pb.ExecuteRequest.UPLOAD_FIELD_NUMBER,
)
_INPUTS, _DATA = pb.ExecuteRequest.INPUTS_FIELD_NUMBER, pb.Tensor.DATA_FIELD_NUMBER
_ID, _RAW = ModelInferRequest.ID_FIELD_NUMBER, ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_OF_EXECUTE = frozenset((_INPUTS, *_NOT_PLAIN))
_OF_TENSOR = frozenset((_DATA, pb.Tensor.PLACE_FIELD_NUMBER))
_OF_INFER = frozenset((_ID, _RAW))


class NotSplit(Exception):
    """The message is malformed or unusual, so Protocol Buffers should parse it whole."""


class SplitRequest(NamedTuple):
    rest: bytes
    """The serialized message without its tensors' bytes and its id."""
    tensors: Sequence[Part]
    id: bytes = b""


def split_execute(message: bytes) -> SplitRequest:
    rest, inputs = _take_fields(memoryview(message), _OF_EXECUTE)
    tensors: list[Part] = []
    for number, tensor in inputs:
        kept, taken = _take_fields(tensor, _OF_TENSOR, _MOST_FIELDS // len(inputs))
        if number != _INPUTS or len(taken) > 1 or (taken and taken[0][0] != _DATA):
            raise NotSplit
        tensors.append(taken[0][1] if taken else b"")
        rest += delimited(_INPUTS, kept)
    return SplitRequest(b"".join(rest), tensors)


def split_infer(message: bytes) -> SplitRequest:
    rest, taken = _take_fields(memoryview(message), _OF_INFER)
    tensors, name = [], b""
    for number, content in taken:
        if number == _RAW:
            tensors.append(content)
            continue
        try:
            (name := bytes(content)).decode()
        except UnicodeDecodeError:
            raise NotSplit from None
    return SplitRequest(b"".join(rest), tensors, name)


def infer_response(message: bytes, outputs: Sequence[Array], request_id: bytes = b"") -> list[Part]:
    """Joined, they are the serialized ModelInferResponse with these raw outputs and this id."""
    parts: list[Part] = [message]
    if request_id:
        parts += delimited(ModelInferResponse.ID_FIELD_NUMBER, [request_id])
    for each in outputs:
        parts += delimited(ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, [each.data])
    return parts


def delimited(number: int, parts: Sequence[Part]) -> list[Part]:
    """A field of bytes, text or a message, whose content is the parts in order."""
    return [_varint(number << 3 | _DELIMITED) + _varint(sum(map(len, parts))), *parts]


def _take_fields(
    message: memoryview, numbers: Collection[int], most: int = _MOST_FIELDS
) -> tuple[list[Part], list[tuple[int, memoryview]]]:
    """The other fields as they were, and the content of each length-delimited one in `numbers`."""
    kept: list[Part] = []
    taken = []
    at = kept_from = 0
    for _ in range(most):
        if at >= len(message):
            break
        start = at
        tag, at = _read_varint(message, at)
        if (kind := tag & 7) == _DELIMITED:
            length, at = _read_varint(message, at)
            at += length
            if tag >> 3 in numbers:
                kept.append(message[kept_from:start])
                taken.append((tag >> 3, message[at - length : at]))
                kept_from = at
        elif kind == _VARINT:
            _, at = _read_varint(message, at)
        elif kind in (_FIXED_64, _FIXED_32):
            at += 8 if kind == _FIXED_64 else 4
        else:
            raise NotSplit
    if at != len(message):
        raise NotSplit
    kept.append(message[kept_from:])
    return kept, taken


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    if at < len(message) and (value := message[at]) < 0x80:
        return value, at + 1
    value = 0
    for count, byte in enumerate(message[at : at + _MOST_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            if count and not byte:  # Padded. Parsers differ on how much of that they allow.
                break
            return value, at + count + 1
    raise NotSplit


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
