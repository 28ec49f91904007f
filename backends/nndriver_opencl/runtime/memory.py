"""Device buffers and pinned host memory. Drivers reuse memory as it is, so all starts as zeros."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import pyopencl as cl

from nndriver.budget import Charge, check_room
from nndriver.model.types import Array
from nndriver_opencl.planning.plan import Slot
from nndriver_opencl.runtime import forking

_WIDEST_PATTERN = 16


def zeroed_buffer(queue: cl.CommandQueue, size: int) -> cl.Buffer:
    """It waits for the zeros, so that a lack of memory shows now. The caller charges for it."""
    # Some drivers write one pattern at a time, and one of a single byte is slow.
    patterns = max(-(-size // _WIDEST_PATTERN), 1)
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, patterns * _WIDEST_PATTERN)
    zeros = np.zeros(_WIDEST_PATTERN, np.uint8)
    cl.enqueue_fill_buffer(queue, buffer, zeros, 0, buffer.size).wait()
    return buffer


def upload(queue: cl.CommandQueue, buffer: cl.Buffer, offset: int, array: Array) -> None:
    """Returns once any queue can see the bytes. Unlike COPY_HOST_PTR, it lets Python run."""
    cl.enqueue_copy(queue, buffer, array, dst_offset=offset, is_blocking=False).wait()


def pinned_bytes(queue: cl.CommandQueue, size: int, subject: str) -> Array:
    """At least one byte of host memory that a GPU reads many times faster than any other."""
    check_room(size, subject)
    buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, max(size, 1))
    return mapped_bytes(queue, buffer, subject)


def mapped_bytes(queue: cl.CommandQueue, buffer: cl.Buffer, subject: str) -> Array:
    """A buffer that lies on the host, as zeros. It is charged until the array is freed."""
    charge = Charge(buffer.size, subject)
    flags = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
    mapped, _ = cl.enqueue_map_buffer(queue, buffer, flags, 0, (buffer.size,), np.dtype(np.uint8))
    array = np.asarray(mapped)
    array.fill(0)
    charge.tie_to(array)
    forking.keep_in_children(array)
    return array


def address_of(array: Array) -> int:
    """Of a contiguous array that has elements. `array.ctypes` takes four times as long."""
    if array.flags.writeable:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return int(array.ctypes.data)


def is_pinned(array: Array) -> bool:
    owner = getattr(array.base, "base", array.base)
    return isinstance(owner, cl.MemoryMap)


def span_of(slots: Sequence[Slot]) -> tuple[int, int]:
    """The offset and size of the part of an arena that has these tensors."""
    start = min((slot.offset for slot in slots), default=0)
    return start, max((slot.offset + slot.nbytes for slot in slots), default=0) - start


def views_of(slots: Iterable[Slot], memory: Array, start: int) -> list[Array]:
    """`memory` mirrors the arena from that offset on."""
    return [np.ndarray(shape, dtype, memory, offset - start) for dtype, shape, offset in slots]
