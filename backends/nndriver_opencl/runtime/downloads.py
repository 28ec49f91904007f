"""Moves a run's outputs from its arena to pinned memory, which for large ones is the result."""

import mmap
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pyopencl as cl

# What `cl.enqueue_copy` ends in, after microseconds of looking at its arguments.
from pyopencl._cl import _enqueue_read_buffer

from nndriver.backend.contract import RowPlaces
from nndriver.errors import OverLimit
from nndriver.model.types import Array
from nndriver_opencl.planning.plan import Slot
from nndriver_opencl.runtime import enqueue
from nndriver_opencl.runtime.copying import copy_of
from nndriver_opencl.runtime.device import OpenCLDevice
from nndriver_opencl.runtime.kernel_transfers import KernelTransfer
from nndriver_opencl.runtime.lending import lease, page_start, whole_pages
from nndriver_opencl.runtime.memory import pinned_bytes, span_of, views_of
from nndriver_opencl.runtime.pinned_pools import PinnedPools
from nndriver_opencl.runtime.tensors import OpenCLTensor
from nndriver_opencl.runtime.zero_copy import MOST_COPIED_BYTES, Place

_LEAST_LENT_BYTES, _MOST_LENT_BYTES = 2**15, 2**26
_MOST_LENT = 2
"""A loop holds its last result until it has the next. Who keeps more of them gets copies."""
_LEAST_ROW_BYTES = 2**16
"""A smaller row is copied in the time that a transfer of its own takes."""
_MOST_UNWANTED_BYTES = 2**19
"""One copy of all the outputs is then quicker than a copy of each that has no target."""

Places = Mapping[int, RowPlaces]
"""By an output's number."""
_Read = tuple[int, int, int]
"""An offset in the arena, a size, and an address on the host."""


class _Mirror:
    """Host memory with room for the outputs, and a function that fills it once the run is over."""

    def __init__(
        self,
        memory: Array,
        views: list[Array],
        fill: Callable[[], object],
        place: Place | None = None,
    ) -> None:
        self.pages, self.views, self.fill = memory.data, views, fill
        self.place = place
        """None unless kernels can store to it."""
        self.holder: Callable[[], object] = lambda: None
        """Gives the lease, while a caller has any view of it."""


class Downloader:
    """Brings back the outputs, which are neighbours in the arena, in one transfer."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        arena: cl.Buffer,
        arena_memory: Array | None,
        slots: Sequence[Slot],
        device: OpenCLDevice,
        store: KernelTransfer | None,
    ) -> None:
        """An arena that lies on the host has `arena_memory`, and is its own mirror."""
        self._queue, self._arena, self._slots = queue, arena, slots
        self._start, self._size = span_of(slots)
        self._zero_copy = device.zero_copy if 0 < self._size <= MOST_COPIED_BYTES else None
        self._store = store
        if arena_memory is None:
            self._own = self._new_mirror()
        else:
            self._own = _Mirror(arena_memory, views_of(slots, arena_memory, 0), queue.finish)
        self._lendable: list[_Mirror] = []
        is_each_apart = len({slot.offset for slot in slots}) == len(slots)
        self._lends = is_each_apart and _LEAST_LENT_BYTES <= self._size <= _MOST_LENT_BYTES
        self._filled, self._has_run = self._own, False
        self._pools = device.pinned_pools if arena_memory is None else None
        self._read = enqueue.reader(queue, arena)
        self._rows: list[_Read] = []
        self._lent: list[Array] = []
        self._placed: Places = {}
        """The outputs of the last run that go to their rows' places."""

    @property
    def views(self) -> list[Array]:
        """Of the last run's outputs."""
        return self._filled.views

    def prepare(self, may_be_stored: bool) -> None:
        """Before the last launch, whose kernel then stores all the outputs if it may and can."""
        if self._store:
            self._store.use(self._choose_mirror().place if may_be_stored else None)

    def receive(
        self, targets: Sequence[OpenCLTensor | None] = (), places: Places | None = None
    ) -> None:
        """Waits for the run, and fills the view of each tensor that has no target or places."""
        self._placed, self._rows, self._lent = {}, [], []
        if places and self._pools and self._receive_all_but_rows(places, self._pools):
            return
        store = self._store if self._store and self._store.place else None
        mirror = self._filled if store else self._choose_mirror(may_lend=not targets)
        if mirror is not self._own:  # Now, while the kernels run.
            mirror.holder = weakref.ref(memory := lease(mirror.pages))
            self._lent = views_of(self._slots, memory, self._start)
        if store and self._await_stores(store):
            return
        if not targets or (self._zero_copy and self._size <= _MOST_UNWANTED_BYTES):
            mirror.fill()
            return
        for number, (view, slot) in enumerate(zip(self.views, self._slots, strict=True)):
            if number >= len(targets) or targets[number] is None:
                cl.enqueue_copy(self._queue, view, self._arena, src_offset=slot.offset)
        self._queue.finish()

    def deliver(self, targets: Sequence[OpenCLTensor | None]) -> None:
        for target, slot in zip(targets, self._slots, strict=False):
            if target is not None:
                cl.enqueue_copy(
                    self._queue,
                    target.buffer,
                    self._arena,
                    src_offset=slot.offset,
                    byte_count=target.nbytes,
                )
        self._queue.finish()

    def deliver_rows(self) -> None:
        if self._rows:
            self._transfer(self._rows)

    def results(self, numbers: Iterable[int]) -> list[Any]:
        """Those outputs of the last run, as their places or as arrays that are the caller's."""
        placed, lent, self._placed, self._lent = self._placed, self._lent, {}, []
        if self._filled is self._own:
            return [placed.get(each) or copy_of(self._own.views[each]) for each in numbers]
        return [lent[each] for each in numbers]

    def _choose_mirror(self, may_lend: bool = True) -> _Mirror:
        # The first run is a warm-up, for which no more memory is worth taking.
        lends = self._lends and self._has_run and may_lend
        self._filled, self._has_run = self._free_mirror() if lends else self._own, True
        return self._filled

    def _await_stores(self, store: KernelTransfer) -> bool:
        """False after a stall."""
        store.count_launch()
        self._queue.flush()
        if store.signals.arrive():
            return True
        self._queue.finish()
        return store.signals.arrive()

    def _receive_all_but_rows(self, places: Places, pools: PinnedPools) -> bool:
        """False unless there are large rows, and every one has a place that is pinned."""
        self._queue.flush()  # The kernels run while the transfers are worked out.
        rows: list[_Read] = []
        others: list[_Read] = []
        placed = {}
        for number, slot in enumerate(self._slots):
            own = places.get(number)
            if own and (size := slot.nbytes // len(own)) >= _LEAST_ROW_BYTES:
                placed[number] = own
                rows += [
                    (slot.offset + row * size, size, each.nbytes == size and pools.address_of(each))
                    for row, each in enumerate(own)
                    if each is not None
                ]
            elif slot.nbytes:
                others.append((slot.offset, slot.nbytes, self._own.views[number].ctypes.data))
        if not (placed and all(address for _, _, address in rows)):
            return False
        self._transfer(others)
        self._filled, self._placed, self._rows = self._own, placed, rows
        return True

    def _transfer(self, reads: list[_Read]) -> None:
        try:
            for each in reads:
                self._read(*each)
        finally:
            self._queue.finish()

    def _free_mirror(self) -> _Mirror:
        for mirror in self._lendable:
            if mirror.holder() is None:
                return mirror
        if len(self._lendable) < _MOST_LENT:
            with suppress(OverLimit, cl.Error):
                self._lendable.append(self._new_mirror())
                return self._lendable[-1]
            self._lends = False
        return self._own

    def _new_mirror(self) -> _Mirror:
        queue, start, size = self._queue, self._start, self._size
        room = whole_pages(size) + mmap.PAGESIZE
        host = self._zero_copy and self._zero_copy.allocate(queue, room)
        whole = host.memory if host else pinned_bytes(queue, room, "the outputs of a run")
        first = page_start(whole)
        memory = whole[first : first + whole_pages(size)]
        fill: Callable[[], object]
        fill = partial(_enqueue_read_buffer, queue, self._arena, memory[:size], start)
        if host and self._zero_copy:
            fill = self._zero_copy.copier(queue, self._arena, start, host.buffer, first, size)
        place = Place(host.buffer, first) if host else None
        return _Mirror(memory, views_of(self._slots, memory, start), fill, place)
