"""The HAL's compilation cache.

It holds the model and its settings, and never code: what comes back is validated like any model,
so a forged cache gains nothing. Backends find compiled code by content, in their own cache.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.transport.uploads import Upload
from nndriver.transport.wire import MAX_MESSAGE_BYTES
from nndriver.v1 import driver_pb2 as pb

TOKEN_BYTES = 32
_FORMAT = b"nndriver model cache 1\n"
_HEADER_BYTES = len(_FORMAT) + hashlib.sha256().digest_size


@dataclass(frozen=True)
class CacheFiles:
    token: bytes
    model: Sequence[int]
    data: Sequence[int]
    """Both are open descriptors."""

    @property
    def has_right_counts(self) -> bool:
        return (len(self.model), len(self.data)) == (1, 0)


def check_token(token: bytes) -> None:
    require(len(token) == TOKEN_BYTES, f"a cache token has {TOKEN_BYTES} bytes, not {len(token)}")


def pack(upload: Upload, token: bytes, preference: int, priority: int) -> bytes:
    model, _ = upload.message(inline=True)
    kept = pb.PrepareRequest(
        model=model, half=upload.half, preference=preference, priority=priority
    )
    payload = kept.SerializeToString()
    return _header(token, payload) + payload


def unpack(content: bytes, token: bytes) -> pb.PrepareRequest:
    payload = content[_HEADER_BYTES:]
    if not content.startswith(_FORMAT):
        raise _refusal("it is not in this nndriver's format")
    if content[:_HEADER_BYTES] == _header(token, payload):
        with suppress(DecodeError):
            return pb.PrepareRequest.FromString(payload)
    raise _refusal("it is damaged, or was made for another token")


def read_file(descriptor: int) -> bytes:
    """Whatever its offset is."""
    try:
        size = os.fstat(descriptor).st_size
        if size > MAX_MESSAGE_BYTES:
            raise _refusal("it is too large")
        return os.pread(descriptor, size, 0)
    except OSError as error:
        raise _refusal(error.strerror or "it cannot be read") from None


def write_file(descriptor: int, content: bytes) -> None:
    """Failing to save never fails a prepare, and what is cut short is refused later."""
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, content, 0)


def _header(token: bytes, payload: bytes) -> bytes:
    checksum = hashlib.sha256(token)
    checksum.update(payload)
    return _FORMAT + checksum.digest()


def _refusal(reason: str) -> DriverError:
    return DriverError(ErrorStatus.GENERAL_FAILURE, f"cannot use the cache: {reason}")
