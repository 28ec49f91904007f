"""Moves a run's inputs and outputs, through pinned memory, which a GPU reads many times faster."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np
import pyopencl as cl

from nndriver.model.types import Array
from nndriver_opencl.plan import Slot

_PIECE_BYTES = 2**21
"""One core copies far slower than the bus, so larger arrays are shared among threads."""
_MOST_PIECES = 16
_COPIERS = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8), "nndriver-copy")


def pinned_bytes(queue: cl.CommandQueue, size: int) -> Array:
    buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, max(size, 1))
    flags = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
    mapped, _ = cl.enqueue_map_buffer(queue, buffer, flags, 0, (buffer.size,), np.dtype(np.uint8))
    return np.asarray(mapped)


def _is_pinned(array: Array) -> bool:
    owner = getattr(array.base, "base", array.base)
    return isinstance(owner, cl.MemoryMap) and array.flags.c_contiguous


def _copy_in_pieces(target: Array, source: Array) -> Iterable[Array]:
    """Yields the target's pieces in order, each once it is filled."""
    count = min(target.nbytes // _PIECE_BYTES, _MOST_PIECES)
    if count < 2 or not source.flags.c_contiguous:
        np.copyto(target, source)
        return [target]
    targets, sources = (np.array_split(each.reshape(-1), count) for each in (target, source))
    copies = _COPIERS.map(np.copyto, targets, sources)
    return (piece for _, piece in zip(copies, targets, strict=True))


class Staging:
    """Pinned memory that mirrors neighbouring tensors of an arena."""

    def __init__(self, queue: cl.CommandQueue, arena: cl.Buffer, slots: Sequence[Slot]) -> None:
        self._arena, self._slots = arena, slots
        self._start = min((slot.offset for slot in slots), default=0)
        ends = (s.offset + np.dtype(s.dtype).itemsize * int(np.prod(s.shape)) for s in slots)
        self._bytes = pinned_bytes(queue, max(ends, default=0) - self._start)
        self._is_small = self._bytes.nbytes < 2 * _PIECE_BYTES
        self.views: list[Array] = [
            np.ndarray(slot.shape, slot.dtype, self._bytes, slot.offset - self._start)
            for slot in slots
        ]

    def send(self, queue: cl.CommandQueue, arrays: Sequence[Array]) -> list[cl.Event]:
        """Hold the events until the run ends: pyopencl waits for a transfer that loses its own."""
        if self._is_small and not any(map(_is_pinned, arrays)):
            for view, array in zip(self.views, arrays, strict=True):
                np.copyto(view, array)
            return [self._write(queue, self._bytes, self._start)] if arrays else []
        events = []
        for view, array, (_, _, offset) in zip(self.views, arrays, self._slots, strict=True):
            for piece in [array] if _is_pinned(array) else _copy_in_pieces(view, array):
                events.append(self._write(queue, piece, offset))
                offset += piece.nbytes
        return events

    def receive(self, queue: cl.CommandQueue) -> None:
        """Waits for the queue, and fills `views`."""
        cl.enqueue_copy(queue, self._bytes, self._arena, src_offset=self._start)

    def copies(self, count: int) -> list[Array]:
        """Of the first views."""
        if self._is_small:
            return [view.copy() for view in self.views[:count]]
        arrays = [np.empty_like(view) for view in self.views[:count]]
        for array, view in zip(arrays, self.views, strict=False):
            list(_copy_in_pieces(array, view))
        return arrays

    def _write(self, queue: cl.CommandQueue, array: Array, offset: int) -> cl.Event:
        return cl.enqueue_copy(queue, self._arena, array, dst_offset=offset, is_blocking=False)
