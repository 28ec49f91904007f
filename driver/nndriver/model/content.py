"""A model's bytes, held once and where nobody can change them.

Large ones lie in a sealed memfd. Constants are views of its mapping, and a service on the same
host maps the very same pages.
"""

import fcntl
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from nndriver.budget import Charge
from nndriver.errors import DriverError, ErrorStatus, invalid, require
from nndriver.model.types import Array

LEAST_SEALED_BYTES = 2**20
"""Smaller content is plain `bytes`, since each mapping costs two descriptors."""
CHUNK_BYTES = 2**20

SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE


class SealedBytes(mmap.mmap):
    """A read-only mapping of a memfd that can be neither written nor resized."""

    descriptor: int

    def __reduce__(self) -> tuple[Any, ...]:
        return content_of, (self[:],)


Content = bytes | SealedBytes

_charges: weakref.WeakValueDictionary[int, Charge] = weakref.WeakValueDictionary()


class ContentWriter:
    """Collects content piece by piece. Given a size, it holds the pieces to exactly that."""

    def __init__(self, size: int | None = None) -> None:
        self._left = size
        with _reporting_exhaustion():
            self._descriptor = os.memfd_create("model", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def write(self, piece: bytes | memoryview) -> None:
        rest = memoryview(piece).cast("B")
        if self._left is not None:
            require(len(rest) <= self._left, "the model has more bytes than its stated size")
            self._left -= len(rest)
        with _reporting_exhaustion():
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]

    def finish(self) -> Content:
        require(not self._left, f"the model's last {self._left} bytes are missing")
        fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, SEALS)
        return map_content(self._descriptor)


def join_content(pieces: Iterable[bytes | memoryview], size: int) -> Content:
    writer = ContentWriter(size)
    for piece in pieces:
        writer.write(piece)
    return writer.finish()


def content_of(given: Content | bytearray | memoryview) -> Content:
    """A copy, unless it is content already."""
    if isinstance(given, SealedBytes):
        return given
    size = memoryview(given).nbytes
    return bytes(given) if size < LEAST_SEALED_BYTES else join_content([memoryview(given)], size)


def memory_behind(array: Array) -> object:
    """What the array is a view of, through any number of views. None if that is an array."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner


def content_behind(array: Array) -> Content:
    """The content that the array is a view of, if it spans all of it. Otherwise a copy."""
    owner = memory_behind(array)
    if isinstance(owner, Content) and len(owner) == array.nbytes and array.flags.c_contiguous:
        return owner
    return array.tobytes()


def charge_once(content: Content) -> Charge:
    """The one charge for this content, however many models share it. Keep both together."""
    charge = _charges.get(id(content))
    if charge is None:
        charge = _charges[id(content)] = Charge(len(content), "the file")
    return charge


def chunks_of(content: Content) -> Iterator[bytes]:
    """Read through the descriptor, so that sending a model does not make it resident here."""
    for start in range(0, len(content), CHUNK_BYTES):
        if isinstance(content, SealedBytes):
            yield os.pread(content.descriptor, CHUNK_BYTES, start)
        else:
            yield content[start : start + CHUNK_BYTES]


def map_content(descriptor: int) -> Content:
    """The content of a sealed memfd, which may be another process's. The caller keeps it."""
    try:
        is_sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & SEALS == SEALS
        status = os.fstat(descriptor)
        # A file of huge pages takes the seals too, yet reading it can fail with SIGBUS.
        is_ordinary = status.st_dev == memfd_device()
        first = os.pread(descriptor, LEAST_SEALED_BYTES, 0) if is_sealed and is_ordinary else None
    except OSError:
        first = None
    if first is None:
        raise invalid("a model's descriptor must be a memfd sealed against writing and resizing")
    if status.st_size < LEAST_SEALED_BYTES:
        return first
    with _reporting_exhaustion():
        # Before Linux 6.7, a memfd that is sealed against writing takes only private mappings.
        content = SealedBytes(descriptor, status.st_size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        content.descriptor = os.dup(descriptor)
    weakref.finalize(content, os.close, content.descriptor).atexit = False
    return content


@cache
def memfd_device() -> int:
    """The `st_dev` of every ordinary memfd."""
    with os.fdopen(os.memfd_create("probe", os.MFD_CLOEXEC), "rb") as file:
        return os.fstat(file.fileno()).st_dev


@contextmanager
def _reporting_exhaustion() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot hold the model in memory: {error.strerror}"
        raise DriverError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message) from None
