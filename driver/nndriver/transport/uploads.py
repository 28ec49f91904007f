"""A model as it travels to a service and as the store keeps it, at any size."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO, Self

from google.protobuf.message import DecodeError, EncodeError

from nndriver import limits
from nndriver.budget import check_room
from nndriver.errors import ErrorStatus, OverLimit, invalid, require
from nndriver.formats.model import Model, TfliteSource
from nndriver.graph.batching import with_batch
from nndriver.model.content import CHUNK_BYTES, Content, SealedBytes, content_of, join_content
from nndriver.transport.wire import MAX_MESSAGE_BYTES
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import model_pb2

KEY_PREFIX = "sha256:"

_MODEL_TAG = b"\x0a"
_TAGS = {pb.ATTACHMENT_OPERATION_LIST: b"\x0a", pb.ATTACHMENT_TFLITE: b"\x12"}
"""How Protocol Buffers start the fields `Upload.model`, `Model.operation_list` and `.tflite`."""
_MOST_OPTION_BYTES = 2**24


@dataclass(frozen=True)
class Upload:
    """All that decides what a prepared model computes."""

    kind: pb.Attachment.ValueType
    content: Content
    """A .tflite file, or a serialized operation list."""
    options: pb.Model
    """With no format."""
    half: bool

    @classmethod
    def of(cls, model: Model, half: bool = False) -> Self:
        require(isinstance(model, Model), f"expected a nndriver.Model, not {type(model).__name__}")
        source, options = model.source, pb.Model(batch=model.batch)
        if not isinstance(source, TfliteSource):
            return cls(pb.ATTACHMENT_OPERATION_LIST, _serialized(source), options, bool(half))
        shapes = [model_pb2.Shape(extents=shape) for shape in source.input_shapes or ()]
        options.MergeFrom(pb.Model(signature=source.signature, input_shapes=shapes))
        return cls(pb.ATTACHMENT_TFLITE, content_of(source.content), options, bool(half))

    @classmethod
    def from_message(
        cls, message: pb.Model, attachment: Content | None = None, half: bool = False
    ) -> Self:
        options = pb.Model(input_shapes=message.input_shapes, batch=message.batch)
        if message.HasField("signature"):
            options.signature = message.signature
        if message.HasField("tflite"):
            kind, content = pb.ATTACHMENT_TFLITE, content_of(message.tflite)
        elif message.HasField("operation_list"):
            kind, content = pb.ATTACHMENT_OPERATION_LIST, _serialized(message.operation_list)
        elif message.attachment in _TAGS and attachment is not None:
            kind, content = message.attachment, attachment
        else:
            raise invalid("the request has no model")
        limits.check("model_bytes", len(content), "the model")
        return cls(kind, content, options, half)

    @classmethod
    def read(cls, file: BinaryIO) -> Self:
        """The inverse of `pieces`. A file that is something else raises ValueError."""
        model_tag, model_size, start = file.read(1), _read_varint(file), file.tell()
        kind = {tag: kind for kind, tag in _TAGS.items()}.get(file.read(1))
        size, offset = _read_varint(file), file.tell()
        rest = start + model_size - offset - size
        if model_tag != _MODEL_TAG or not kind or not 0 <= rest <= _MOST_OPTION_BYTES:
            raise ValueError("it is not an upload")
        if file.seek(0, 2) - start - model_size not in range(_MOST_OPTION_BYTES):
            raise ValueError("it is cut short")
        limits.check("model_bytes", size, "the model")
        check_room(size, "the model")
        file.seek(offset)
        starts = range(0, size, CHUNK_BYTES)
        content = join_content((file.read(min(CHUNK_BYTES, size - at)) for at in starts), size)
        try:
            options = pb.Model.FromString(file.read(rest))
            return cls(kind, content, options, pb.Upload.FromString(file.read()).half)
        except DecodeError as error:
            raise ValueError("its options are damaged") from error

    def message(self, *, inline: bool = False) -> tuple[pb.Model, SealedBytes | None]:
        """The message, and for large content that need not be inline, its attachment."""
        message, content = pb.Model(), self.content
        message.CopyFrom(self.options)
        if isinstance(content, SealedBytes) and not inline:
            message.attachment = self.kind
            return message, content
        if len(content) > MAX_MESSAGE_BYTES - CHUNK_BYTES:
            raise _too_large("a model that must travel in one message")
        if self.kind == pb.ATTACHMENT_TFLITE:
            message.tflite = content[:]
        else:
            message.operation_list.MergeFromString(content[:])
        return message, None

    def pieces(self) -> list[bytes | memoryview]:
        """The message `Upload`, serialized, but with no copy of the content and no limit on it."""
        start = _TAGS[self.kind] + _varint(len(self.content))
        options = self.options.SerializeToString(deterministic=True)
        head = _MODEL_TAG + _varint(len(start) + len(self.content) + len(options)) + start
        tail = options + pb.Upload(half=self.half).SerializeToString()
        return [head, memoryview(self.content), tail]

    @cached_property
    def digest(self) -> bytes:
        total = hashlib.sha256()
        for piece in self.pieces():
            total.update(piece)
        return total.digest()

    def load(self) -> Model:
        options = self.options
        if self.kind == pb.ATTACHMENT_TFLITE:
            model = Model.from_tflite(
                self.content,
                signature=options.signature if options.HasField("signature") else None,
                input_shapes=[shape.extents for shape in options.input_shapes] or None,
            )
        else:
            check_room(len(self.content), "the model")
            message = model_pb2.OperationList()
            try:
                message.ParseFromString(memoryview(self.content))  # type: ignore[arg-type]
            except DecodeError:
                raise invalid("the model is no OperationList of at most 2 GiB") from None
            model = Model.from_operation_list(message)
        return with_batch(model, options.batch or 1)


def _serialized(message: model_pb2.OperationList) -> Content:
    try:
        return content_of(message.SerializeToString(deterministic=True))
    except EncodeError:
        raise _too_large("an operation list") from None


def _too_large(subject: str) -> OverLimit:
    return OverLimit(
        ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
        f"{subject} is limited to 2 GiB by Protocol Buffers; a .tflite file may be larger",
    )


def _varint(number: int) -> bytes:
    digits = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        (digit,) = file.read(1)
        number |= (digit & 0x7F) << shift
        if digit < 0x80:
            break
    return number
