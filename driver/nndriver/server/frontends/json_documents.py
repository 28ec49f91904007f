"""Parses JSON documents, checks their fields, and writes the protocol's messages as JSON."""

import time
from typing import Any, TypeVar, cast

import rapidjson
from google.protobuf.message import Message

from nndriver.errors import ErrorStatus, OverLimit, invalid

MAX_JSON_BYTES = 2**26  # As Triton. Parsed, it takes up to 25 times as much.
_CHUNK_BYTES = 2**14
_KINDS = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "an integer",
    bool: "a boolean",
}

_Value = TypeVar("_Value")


def parse_object(text: bytes | memoryview) -> dict[str, Any]:
    """Other threads can run while it parses, which `json.loads` would not let them."""
    if len(text) > MAX_JSON_BYTES:
        raise OverLimit(
            ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
            f"the JSON has {len(text)} bytes, and at most {MAX_JSON_BYTES} are read: "
            "send large tensors as binary data",
        )
    try:
        document = rapidjson.load(cast(Any, _YieldingReader(text)), chunk_size=_CHUNK_BYTES)
    except (ValueError, RecursionError) as error:
        raise invalid(f"the request is not valid JSON: {error}") from None
    return checked(document, dict, "the request")


def checked(value: object, kind: type[_Value], subject: str) -> _Value:
    if type(value) is not kind:  # Not `isinstance`, for which a boolean is an integer.
        raise invalid(f"{subject} must be {_KINDS[kind]}")
    return value


def field(
    document: dict[str, Any], key: str, kind: type[_Value], default: _Value | None = None
) -> _Value:
    """Without a default, the field is required. A null counts as absent."""
    value = document.get(key)
    return checked(default if value is None else value, kind, repr(key))


def size_field(document: dict[str, Any], key: str, default: int | None = None) -> int:
    size = field(document, key, int, default)
    if not 0 <= size < 2**63:
        raise invalid(f"{key!r} must be 0 or more, and fit in 63 bits")
    return size


def to_document(message: Message, with_unset: bool = False) -> dict[str, Any]:
    """As Triton writes it. Protobuf's own JSON form would put 64-bit integers in quotes.

    `with_unset` also writes the nested messages that are not set, as zeros.
    """

    def convert(descriptor: Any, value: Any) -> Any:
        if descriptor.enum_type:
            return descriptor.enum_type.values_by_number[value].name
        return to_document(value, with_unset) if descriptor.message_type else value

    document: dict[str, Any] = {}
    for each in message.DESCRIPTOR.fields:
        value = getattr(message, each.name)
        if each.message_type and each.message_type.GetOptions().map_entry:
            entry = each.message_type.fields_by_name["value"]
            document[each.name] = {str(key): convert(entry, value[key]) for key in value}
        elif each.is_repeated:
            document[each.name] = [convert(each, element) for element in value]
        elif with_unset or not each.has_presence or message.HasField(each.name):
            document[each.name] = convert(each, value)
    return document


def let_other_threads_run() -> None:
    """Left alone, Python would make the event loop wait 5 ms after each of its system calls."""
    time.sleep(0)


class _YieldingReader:
    def __init__(self, text: bytes | memoryview) -> None:
        self._text, self._position = text, 0

    def read(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if 0 < start < len(self._text):
            let_other_threads_run()
        return bytes(self._text[start : self._position])
