"""Moves a run's inputs and outputs, through pinned memory, which a GPU reads many times faster."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import TypeVar

import numpy as np
import pyopencl as cl

# What `cl.enqueue_copy` ends in, after microseconds of looking at its arguments.
from pyopencl._cl import _enqueue_read_buffer, _enqueue_write_buffer

from nndriver.model.types import Array
from nndriver_opencl.planning.plan import Slot
from nndriver_opencl.runtime.memory import is_pinned, pinned_bytes
from nndriver_opencl.runtime.tensors import OpenCLTensor
from nndriver_opencl.runtime.zero_copy import MOST_COPIED_BYTES, ZeroCopy

_Result = TypeVar("_Result")

# One core copies far slower than the bus. More threads than this only wait for Python's lock.
_MOST_THREADS = min(len(os.sched_getaffinity(0)), 6)
_BYTES_PER_THREAD = 2**20
_COPIERS = ThreadPoolExecutor(_MOST_THREADS, "nndriver-copy")


def _in_parts(array: Array, work: Callable[[int, int], _Result]) -> list[_Result]:
    """Calls `work` on ranges of the array's elements, in several threads if it is large."""
    count = max(min(array.nbytes // _BYTES_PER_THREAD, _MOST_THREADS), 1)
    first, *rest = pairwise(array.size * each // count for each in range(count + 1))
    others = [_COPIERS.submit(work, *each) for each in rest]
    try:
        return [work(*first), *(each.result() for each in others)]
    finally:
        wait(others)


class Staging:
    """Pinned memory that mirrors neighbouring tensors of an arena.

    Hold the events that it gives until the run ends: pyopencl waits for a transfer that loses its.
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        arena: cl.Buffer,
        arena_memory: Array | None,
        slots: Sequence[Slot],
        zero_copy: ZeroCopy | None = None,
    ) -> None:
        """An arena that lies on the host has `arena_memory`, and is its own mirror."""
        self._queue, self._arena, self._is_arena = queue, arena, arena_memory is not None
        self._offsets = [slot.offset for slot in slots]
        self._start = min(self._offsets, default=0)
        end = max((slot.offset + slot.nbytes for slot in slots), default=0)
        size = end - self._start
        self._copy_by_kernel: Callable[[], object] | None = None
        may_use_kernel = zero_copy if 0 < size <= MOST_COPIED_BYTES else None
        if arena_memory is not None:
            self._bytes = arena_memory[self._start : end]
        elif may_use_kernel and (mirror := may_use_kernel.mirror(queue, arena, self._start, size)):
            self._bytes, self._copy_by_kernel = mirror
        else:
            self._bytes = pinned_bytes(queue, size, "the inputs and outputs of a run")
        self._is_small = self._bytes.nbytes < 2 * _BYTES_PER_THREAD
        self.views: list[Array] = [
            np.ndarray(slot.shape, slot.dtype, self._bytes, slot.offset - self._start)
            for slot in slots
        ]

    def send(self, inputs: Sequence[Array | OpenCLTensor]) -> object:
        if self._is_small and inputs:
            for view, array in zip(self.views, inputs, strict=True):
                if not isinstance(array, np.ndarray) or is_pinned(array):
                    break
                view[...] = array
            else:
                return self._is_arena or self._write(self._bytes, self._start)
        return [*map(self._send_one, inputs, self.views, self._offsets)]

    def receive(self, targets: Sequence[OpenCLTensor | None] = ()) -> None:
        """Waits for the queue, and fills the view of each tensor that has no target."""
        if self._copy_by_kernel:
            self._copy_by_kernel()
        elif self._is_arena:
            pass
        elif not targets:
            _enqueue_read_buffer(self._queue, self._arena, self._bytes, self._start)
            return
        else:
            for number, (view, offset) in enumerate(zip(self.views, self._offsets, strict=True)):
                if number >= len(targets) or targets[number] is None:
                    cl.enqueue_copy(self._queue, view, self._arena, src_offset=offset)
        self._queue.finish()

    def deliver(self, targets: Sequence[OpenCLTensor | None]) -> None:
        for target, offset in zip(targets, self._offsets, strict=False):
            if target is not None:
                cl.enqueue_copy(
                    self._queue,
                    target.buffer,
                    self._arena,
                    src_offset=offset,
                    byte_count=target.nbytes,
                )
        self._queue.finish()

    def copy_of(self, number: int) -> Array:
        view = self.views[number]
        if self._is_small:
            return view.copy()
        array = np.empty_like(view)
        target, source = array.reshape(-1), view.reshape(-1)
        _in_parts(array, lambda start, end: np.copyto(target[start:end], source[start:end]))
        return array

    def _send_one(self, given: Array | OpenCLTensor, view: Array, offset: int) -> object:
        if isinstance(given, OpenCLTensor):
            return cl.enqueue_copy(
                self._queue, self._arena, given.buffer, dst_offset=offset, byte_count=given.nbytes
            )
        if is_pinned(given):
            return self._write(given, offset)
        if view.nbytes < 2 * _BYTES_PER_THREAD or not given.flags.c_contiguous:
            view[...] = given
            return self._is_arena or self._write(view, offset)
        target, source = view.reshape(-1), given.reshape(-1)

        def send_part(start: int, end: int) -> list[cl.Event]:
            events = []  # In halves, so that the bus moves one while the thread copies the other.
            for low, high in pairwise((start, (start + end) // 2, end)):
                np.copyto(target[low:high], source[low:high])
                events.append(self._write(target[low:high], offset + low * view.itemsize))
            return events

        return _in_parts(view, send_part)

    def _write(self, array: Array, offset: int) -> cl.Event:
        return _enqueue_write_buffer(self._queue, self._arena, array, offset, None, False)
