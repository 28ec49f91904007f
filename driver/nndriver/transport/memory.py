"""Memory that a client and the service both map."""

import fcntl
import mmap
import os
import weakref
from collections.abc import Iterable

import numpy as np

from nndriver.errors import DriverError, ErrorStatus, invalid, require
from nndriver.model.content import memfd_device
from nndriver.model.types import Array

ALIGNMENT = 64
_MOST_BYTES_WITH_GIL = 2**15


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def regions(memory: Array, sizes: Iterable[int], offset: int = 0) -> tuple[list[Array], int]:
    """Views that follow one another, each aligned, and the offset after the last."""
    views = []
    for size in sizes:
        check_region(offset, size, memory.size)
        views.append(memory[offset : offset + size])
        offset += aligned(size)
    return views, offset


def copy_target(region: Array) -> Array | memoryview:
    """A view of flat uint8, to which others of its length are assigned.

    NumPy gives up the GIL for a copy, and handing that over takes longer than a small one does.
    """
    return region.data if region.size <= _MOST_BYTES_WITH_GIL else region


def sealed_descriptor(size: int) -> int:
    """A mapping of a file that shrinks would kill whoever reads it, so this one cannot."""
    descriptor = os.memfd_create("nndriver", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


class Mapping(mmap.mmap):
    """A client's own memory. Arrays over it keep it alive."""

    descriptor: int
    address: int


class SharedMemory:
    """Zeros. It is sent to a service when a request first names it, and freed when dropped."""

    def __init__(self, size: int) -> None:
        require(0 <= size < 2**62, f"memory cannot have {size} bytes")
        try:
            descriptor = sealed_descriptor(max(size, 1))
            try:
                self.mapping = Mapping(descriptor, 0)
            except BaseException:
                os.close(descriptor)
                raise
        except OSError as error:
            raise _exhausted(error) from None
        weakref.finalize(self.mapping, os.close, descriptor)
        self.size = size
        self.array: Array = np.ndarray(size, np.uint8, self.mapping)
        self.mapping.descriptor, self.mapping.address = descriptor, self.array.ctypes.data


def place_of(array: Array) -> tuple[Mapping, int] | None:
    """Its memory and offset, if a service could read it where it lies."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, Mapping) and array.flags.c_contiguous and array.flags.aligned:
        return owner, array.ctypes.data - owner.address
    return None


class Pool(mmap.mmap):
    """A client's memory, in the service. The client may change any byte at any time."""

    descriptors = 1

    @property
    def array(self) -> Array:
        return np.frombuffer(self, np.uint8)


def pool_of(array: Array) -> Pool | None:
    """The one that the array is a view of."""
    owner: object = array.base
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, Pool) else None


def map_pool(descriptor: int) -> Pool:
    """The caller keeps the descriptor."""
    try:
        is_sealed = bool(fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK)
    except OSError:
        is_sealed = False
    # Only after the seal is the size a promise. Huge pages can run out even so, and they are on a
    # device of their own.
    status = os.fstat(descriptor) if is_sealed else None
    if status is None or status.st_dev != memfd_device() or not status.st_size:
        raise invalid("a pool must be an ordinary memfd that is not empty and has F_SEAL_SHRINK")
    try:
        return Pool(descriptor, status.st_size)
    except PermissionError:
        raise invalid("a pool must be open for reading and writing") from None
    except OSError as error:
        raise _exhausted(error) from None


def check_region(offset: int, length: int, size: int) -> None:
    if offset + length > size:
        raise invalid(f"{length} bytes at offset {offset} are beyond its pool of {size}")


def _exhausted(error: OSError) -> DriverError:
    message = f"cannot map shared memory: {error.strerror}"
    return DriverError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
