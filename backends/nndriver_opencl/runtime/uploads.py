"""Moves a run's inputs to its arena, through pinned memory, which a GPU reads many times faster."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from nndriver.backend.contract import Rows
from nndriver.model.types import Array
from nndriver_opencl.planning.plan import Slot
from nndriver_opencl.runtime import enqueue
from nndriver_opencl.runtime.copying import LEAST_SPLIT_BYTES, in_pieces, stage
from nndriver_opencl.runtime.memory import is_pinned, pinned_bytes, span_of, views_of
from nndriver_opencl.runtime.pinned_pools import PinnedPools
from nndriver_opencl.runtime.tensors import OpenCLTensor

Input = Array | Rows | OpenCLTensor

_LEAST_ALONE_BYTES = 2**16
"""A smaller array is copied in the time that it takes to enqueue a transfer."""


class Uploader:
    """Pinned memory that mirrors the inputs, which are neighbours in the arena."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        arena: cl.Buffer,
        arena_memory: Array | None,
        slots: Sequence[Slot],
        pools: PinnedPools | None,
    ) -> None:
        """An arena that lies on the host has `arena_memory`, and is its own mirror."""
        self._queue, self._arena, self._is_arena = queue, arena, arena_memory is not None
        self._offsets, self._pools = [slot.offset for slot in slots], pools
        start, size = span_of(slots)
        if arena_memory is None:
            self._mirror = pinned_bytes(queue, size, "the inputs of a run")
        else:
            self._mirror = arena_memory[start : start + size]
        self.views = views_of(slots, self._mirror, start)
        self._end, self._origin = start + size, self._mirror.ctypes.data - start
        self._write = enqueue.writer(queue, arena)

    def send(self, inputs: Sequence[Input]) -> None:
        """The inputs must live until the queue is empty."""
        first = None  # Of the neighbours that lie in the mirror, and will go in one transfer.
        for given, view, offset in zip(inputs, self.views, self._offsets, strict=True):
            if self._stage_or_send(given, view, offset):
                first = offset if first is None else first
            elif first is not None:
                self._send_mirror(first, offset)
                first = None
        if first is not None:
            self._send_mirror(first, self._end)

    def _stage_or_send(self, given: Input, view: Array, offset: int) -> bool:
        """True if it has been copied to the mirror, and is yet to be sent."""
        if isinstance(given, (np.ndarray, np.generic)):
            if view.nbytes >= _LEAST_ALONE_BYTES and self._send_in_place(given, offset):
                return False
            if view.nbytes < LEAST_SPLIT_BYTES or not given.flags.c_contiguous:
                stage(view, given)
                return True
            self._send_in_pieces(given.reshape(-1), view.reshape(-1), offset)
        elif isinstance(given, tuple):
            if (size := given[0].nbytes) < _LEAST_ALONE_BYTES:
                np.concatenate(given, out=view)
                return True
            for number, row in enumerate(given):
                if not self._send_in_place(row, start := offset + number * size):
                    stage(view[number : number + 1], row)
                    self._send_mirror(start, start + size)
        else:
            cl.enqueue_copy(
                self._queue, self._arena, given.buffer, dst_offset=offset, byte_count=given.nbytes
            )
        return False

    def _send_in_place(self, array: Array, offset: int) -> bool:
        """False unless it lies in pinned memory."""
        if array.base is None or not array.flags.c_contiguous:
            return False
        address = self._pools and self._pools.address_of(array)
        if address := address or (is_pinned(array) and array.ctypes.data):
            self._write(offset, array.nbytes, address)
        return bool(address)

    def _send_in_pieces(self, source: Array, staging: Array, offset: int) -> None:
        """The bus moves one piece while the next is copied."""

        def send(start: int, end: int) -> None:
            stage(staging[start:end], source[start:end])
            self._send_mirror(offset + start * staging.itemsize, offset + end * staging.itemsize)

        in_pieces(staging, send)

    def _send_mirror(self, start: int, end: int) -> None:
        if start < end and not self._is_arena:
            self._write(start, end - start, self._origin + start)
