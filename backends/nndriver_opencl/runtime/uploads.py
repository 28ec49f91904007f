"""Moves a run's inputs to its arena, through pinned memory, which a GPU reads many times faster."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from nndriver.backend.contract import Rows
from nndriver.model.types import Array
from nndriver_opencl.planning.plan import Slot
from nndriver_opencl.runtime import enqueue
from nndriver_opencl.runtime.copying import suits_library
from nndriver_opencl.runtime.device import OpenCLDevice
from nndriver_opencl.runtime.kernel_transfers import LEAST_ALONE_BYTES, Fetcher, KernelTransfer
from nndriver_opencl.runtime.memory import is_pinned, pinned_bytes, span_of, views_of
from nndriver_opencl.runtime.tensors import OpenCLTensor

Input = Array | Rows | OpenCLTensor


class Uploader:
    """Pinned memory that mirrors the inputs, which are neighbours in the arena."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        arena: cl.Buffer,
        arena_memory: Array | None,
        slots: Sequence[Slot],
        device: OpenCLDevice,
        fetch: KernelTransfer | None,
    ) -> None:
        """An arena that lies on the host has `arena_memory`, and is its own mirror."""
        self._queue, self._arena, self._is_arena = queue, arena, arena_memory is not None
        self._offsets, self._pools = [slot.offset for slot in slots], device.pinned_pools
        start, size = span_of(slots)
        zero_copy = device.zero_copy
        host = zero_copy.allocate(queue, size) if zero_copy and fetch else None
        if host:
            self._mirror = host.memory
        elif arena_memory is None:
            self._mirror = pinned_bytes(queue, size, "the inputs of a run")
        else:
            self._mirror = arena_memory[start : start + size]
        self.views = views_of(slots, self._mirror, start)
        self._end, self._origin = start + size, self._mirror.ctypes.data - start
        self._write = enqueue.writer(queue, arena)
        self._write_staged = enqueue.staging_writer(queue, arena)
        self.fetcher: Fetcher | None = None
        if zero_copy and fetch and host:
            self.fetcher = Fetcher(queue, fetch, host.buffer, self.views, zero_copy)

    def send(self, inputs: Sequence[Input]) -> None:
        """The inputs must live until the queue is empty."""
        if self.fetcher:
            self.fetcher.disable()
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
            if view.nbytes < LEAST_ALONE_BYTES or not self._send_directly(given, view, offset):
                view[...] = given
                return True
        elif isinstance(given, tuple):
            if (size := given[0].nbytes) < LEAST_ALONE_BYTES:
                np.concatenate(given, out=view)
                return True
            for number, row in enumerate(given):
                start, own = offset + number * size, view[number : number + 1]
                if not self._send_directly(row, own, start):
                    own[...] = row
                    self._send_mirror(start, start + size)
        else:
            cl.enqueue_copy(
                self._queue, self._arena, given.buffer, dst_offset=offset, byte_count=given.nbytes
            )
        return False

    def _send_directly(self, array: Array, view: Array, offset: int) -> bool:
        """From where it lies if that is pinned, or while it is copied. False if neither will do."""
        if array.base is not None and array.flags.c_contiguous:
            address = self._pools and self._pools.address_of(array)
            if address := address or (is_pinned(array) and array.ctypes.data):
                self._write(offset, array.nbytes, address)
                return True
        if is_sent := suits_library(view, array):
            self._write_staged(offset, view, array)
        return is_sent

    def _send_mirror(self, start: int, end: int) -> None:
        if start < end and not self._is_arena:
            self._write(start, end - start, self._origin + start)
