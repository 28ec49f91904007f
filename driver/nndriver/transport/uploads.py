"""A model as it travels to a service and as the store keeps it, at any size."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import BinaryIO, Self

from google.protobuf.message import DecodeError, EncodeError

from nndriver import limits
from nndriver.budget import check_room
from nndriver.errors import ErrorStatus, OverLimit, invalid, require
from nndriver.formats.model import Model, TfliteSource
from nndriver.graph.batching import with_batch
from nndriver.graph.rewiring import rewired
from nndriver.model.content import CHUNK_BYTES, Content, SealedBytes, content_of, join_content
from nndriver.model.wiring import Wiring
from nndriver.transport.wire import MAX_MESSAGE_BYTES
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import model_pb2

KEY_PREFIX = "sha256:"

_MODEL_TAG = b"\x0a"
_TAGS = {pb.ATTACHMENT_OPERATION_LIST: b"\x0a", pb.ATTACHMENT_TFLITE: b"\x12"}
"""How Protocol Buffers start the fields `Upload.model`, `Model.operation_list` and `.tflite`."""
_WIRING_TAG = b"\x1a"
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
    wiring: Wiring | None = None

    @classmethod
    def of(cls, model: Model, half: bool = False, wiring: Wiring | None = None) -> Self:
        require(isinstance(model, Model), f"expected a nndriver.Model, not {type(model).__name__}")
        source, options = model.source, pb.Model(batch=model.batch)
        wiring = wiring or model.wiring
        if not isinstance(source, TfliteSource):
            content = _serialized(source)
            return cls(pb.ATTACHMENT_OPERATION_LIST, content, options, bool(half), wiring)
        shapes = [model_pb2.Shape(extents=shape) for shape in source.input_shapes or ()]
        options.MergeFrom(pb.Model(signature=source.signature, input_shapes=shapes))
        return cls(pb.ATTACHMENT_TFLITE, content_of(source.content), options, bool(half), wiring)

    @classmethod
    def from_message(
        cls, message: pb.Model, attachment: Content | None = None, half: bool = False
    ) -> Self:
        message, options, wiring = _taken_apart(message)
        if message.HasField("tflite"):
            kind, content = pb.ATTACHMENT_TFLITE, content_of(message.tflite)
        elif message.HasField("operation_list"):
            kind, content = pb.ATTACHMENT_OPERATION_LIST, _serialized(message.operation_list)
        elif message.attachment in _TAGS and attachment is not None:
            kind, content = message.attachment, attachment
        else:
            raise invalid("the request has no model")
        limits.check("model_bytes", len(content), "the model")
        return cls(kind, content, options, half, wiring)

    def with_options(self, message: pb.Model, half: bool) -> Self:
        """The same bytes, with the options of a message that has none of its own."""
        _, options, wiring = _taken_apart(message)
        require(
            self.kind == pb.ATTACHMENT_TFLITE or not options.HasField("signature"),
            "an operation list has no signatures",
        )
        return replace(self, options=options, half=half, wiring=wiring)

    @classmethod
    def read(cls, file: BinaryIO) -> Self:
        """The inverse of `pieces`. A file that is something else raises ValueError."""
        model_tag, model_size, wiring = file.read(1), _read_varint(file), None
        if model_tag == _WIRING_TAG and model_size <= _MOST_OPTION_BYTES:
            wiring, model_tag, model_size = file.read(model_size), file.read(1), _read_varint(file)
        start = file.tell()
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
            half = pb.Upload.FromString(file.read()).half
            decoded = None if wiring is None else _decode_wiring(pb.Wiring.FromString(wiring))
            return cls(kind, content, options, half, decoded)
        except DecodeError as error:
            raise ValueError("its options are damaged") from error

    def message(self, *, inline: bool = False) -> tuple[pb.Model, SealedBytes | None]:
        """The message, and for large content that need not be inline, its attachment."""
        (whole, message), content = options_message(self.options, self.wiring), self.content
        if isinstance(content, SealedBytes) and not inline:
            message.attachment = self.kind
            return whole, content
        if len(content) > MAX_MESSAGE_BYTES - CHUNK_BYTES:
            raise _too_large("a model that must travel in one message")
        if self.kind == pb.ATTACHMENT_TFLITE:
            message.tflite = content[:]
        else:
            message.operation_list.MergeFromString(content[:])
        return whole, None

    def pieces(self) -> list[bytes | memoryview]:
        """The message `Upload`, serialized, but with no copy of the content and no limit on it.

        A wiring comes before it, so that a service which predates wirings cannot read the file.
        """
        start = _TAGS[self.kind] + _varint(len(self.content))
        options = self.options.SerializeToString(deterministic=True)
        head = _MODEL_TAG + _varint(len(start) + len(self.content) + len(options)) + start
        if self.wiring:
            wiring = _encode_wiring(self.wiring).SerializeToString(deterministic=True)
            head = _WIRING_TAG + _varint(len(wiring)) + wiring + head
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
        return rewired(with_batch(model, options.batch or 1), self.wiring)


def options_message(options: pb.Model, wiring: Wiring | None) -> tuple[pb.Model, pb.Model]:
    """A message with no bytes yet, and the part of it in which they belong."""
    whole = pb.Model()
    plain = whole.rewired.model if wiring else whole
    plain.CopyFrom(options)
    if wiring:
        whole.rewired.wiring.CopyFrom(_encode_wiring(wiring))
    return whole, plain


def has_bytes(message: pb.Model) -> bool:
    return _taken_apart(message)[0].WhichOneof("format") is not None


def _taken_apart(message: pb.Model) -> tuple[pb.Model, pb.Model, Wiring | None]:
    """The part that has the bytes, its options, and the wiring."""
    wiring = None
    if message.HasField("rewired"):
        is_bare = len(message.ListFields()) == 1 and not message.rewired.model.HasField("rewired")
        require(is_bare, "a rewired model has one wiring, and its other options in Rewired.model")
        message, wiring = message.rewired.model, _decode_wiring(message.rewired.wiring)
    options = pb.Model(input_shapes=message.input_shapes, batch=message.batch)
    if message.HasField("signature"):
        options.signature = message.signature
    return message, options, wiring


def _encode_wiring(wiring: Wiring) -> pb.Wiring:
    return pb.Wiring(
        by_name=wiring.by_name,
        pairs=[pb.Wiring.Pair(output=source, input=target) for source, target in wiring.pairs],
        outputs=None if wiring.outputs is None else pb.Wiring.Names(names=wiring.outputs),
    )


def _decode_wiring(message: pb.Wiring) -> Wiring | None:
    require(message.ByteSize() <= _MOST_OPTION_BYTES, "the wiring is too large")
    pairs = sorted((each.output, each.input) for each in message.pairs)
    outputs = tuple(message.outputs.names) if message.HasField("outputs") else None
    wiring = Wiring(message.by_name, tuple(pairs), outputs)
    return None if wiring == Wiring() else wiring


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
