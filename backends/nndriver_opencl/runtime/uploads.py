"""Moves a run's inputs to its arena, through pinned memory, which a GPU reads many times faster."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyopencl as cl

# What `cl.enqueue_copy` ends in, after microseconds of looking at its arguments.
from pyopencl._cl import _enqueue_write_buffer

from nndriver.model.types import Array
from nndriver_opencl.planning.plan import Slot
from nndriver_opencl.runtime.copying import LEAST_SHARED_BYTES, in_parts
from nndriver_opencl.runtime.memory import is_pinned, pinned_bytes, span_of, views_of
from nndriver_opencl.runtime.tensors import OpenCLTensor


class Uploader:
    """Pinned memory that mirrors the inputs, which are neighbours in the arena.

    Hold the events that it gives until the run ends: pyopencl waits for a transfer that loses its.
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        arena: cl.Buffer,
        arena_memory: Array | None,
        slots: Sequence[Slot],
    ) -> None:
        """An arena that lies on the host has `arena_memory`, and is its own mirror."""
        self._queue, self._arena, self._is_arena = queue, arena, arena_memory is not None
        self._offsets = [slot.offset for slot in slots]
        self._start, size = span_of(slots)
        if arena_memory is None:
            self._bytes = pinned_bytes(queue, size, "the inputs of a run")
        else:
            self._bytes = arena_memory[self._start : self._start + size]
        self.views = views_of(slots, self._bytes, self._start)

    def send(self, inputs: Sequence[Array | OpenCLTensor]) -> object:
        if self._bytes.size < LEAST_SHARED_BYTES and inputs:
            for view, array in zip(self.views, inputs, strict=True):
                if not isinstance(array, np.ndarray) or is_pinned(array):
                    break
                view[...] = array
            else:
                return self._is_arena or self._write(self._bytes, self._start)
        return [*map(self._send_one, inputs, self.views, self._offsets)]

    def _send_one(self, given: Array | OpenCLTensor, view: Array, offset: int) -> object:
        if isinstance(given, OpenCLTensor):
            return cl.enqueue_copy(
                self._queue, self._arena, given.buffer, dst_offset=offset, byte_count=given.nbytes
            )
        if is_pinned(given):
            return self._write(given, offset)
        if view.nbytes < LEAST_SHARED_BYTES or not given.flags.c_contiguous:
            view[...] = given
            return self._is_arena or self._write(view, offset)
        target, source = view.reshape(-1), given.reshape(-1)

        def send_part(start: int, end: int) -> list[cl.Event]:
            events = []  # In halves, so that the bus moves one while the thread copies the other.
            for low, high in pairwise((start, (start + end) // 2, end)):
                np.copyto(target[low:high], source[low:high])
                events.append(self._write(target[low:high], offset + low * view.itemsize))
            return events

        return in_parts(view, send_part)

    def _write(self, array: Array, offset: int) -> cl.Event:
        return _enqueue_write_buffer(self._queue, self._arena, array, offset, None, False)
