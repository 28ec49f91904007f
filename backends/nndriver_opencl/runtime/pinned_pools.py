"""Pins the parts of clients' pools that hold tensors again and again, so that no core copies those.

NVIDIA's driver pins the memory under a CL_MEM_USE_HOST_PTR buffer, and then moves bytes from those
addresses by DMA. It is given a second mapping of the pages, so that no other transfer can overlap
a pinned range in part.
"""

import ctypes
import logging
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import pyopencl as cl

from nndriver import limits
from nndriver.budget import Account, Charge
from nndriver.errors import OverLimit
from nndriver.model.types import Array
from nndriver.transport.memory import Pool, pool_of
from nndriver_opencl.runtime import forking

USES_BEFORE_PINNING = 8
_MOST_BYTES, _MOST_RANGES_OF_A_POOL = 2**28, 16
_SHARE_OF_MEMORY = 16  # Pinning only saves time, so it must not crowd out models.

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_MREMAP_MAYMOVE, _MAP_FAILED = 1, _POINTER(-1).value
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mremap.restype, _libc.mremap.argtypes = _POINTER, [_POINTER, _SIZE, _SIZE, ctypes.c_int]
_libc.munmap.argtypes = [_POINTER, _SIZE]

_log = logging.getLogger(__name__)


@dataclass(slots=True, weakref_slot=True)
class _Range:
    uses: int = 0
    pinned_address: int = 0


class PinnedPools:
    """Of one device. A range stays pinned for as long as its pool lives."""

    def __init__(self, context: cl.Context) -> None:
        self._context, self._account = context, Account()
        self._ranges = weakref.WeakKeyDictionary[Pool, dict[tuple[int, int], _Range]]()
        self._pinned_arrays: dict[int, tuple[int, weakref.ref[Array]]] = {}
        """Addresses by `id`, while the array lives. A slot brings the same array for each run."""
        self.pinner = ThreadPoolExecutor(1, "nndriver-pin")
        """Pinning takes over a millisecond, which no run should wait for."""

    def address_of(self, array: Array) -> int:
        """Of a contiguous array's bytes in pinned memory, or else 0. It counts as a use."""
        if seen := self._pinned_arrays.get(id(array)):
            return seen[0]
        if (pool := pool_of(array)) is None:
            return 0
        ranges = self._ranges.get(pool) or self._ranges.setdefault(pool, {})
        if (known := ranges.get(place := (array.ctypes.data, array.nbytes))) is None:
            if len(ranges) < _MOST_RANGES_OF_A_POOL:
                ranges[place] = _Range(uses=1)
            return 0
        known.uses += 1
        if known.uses == USES_BEFORE_PINNING:
            self.pinner.submit(self._try_pinning, known, array)
        if address := known.pinned_address:
            forget = partial(self._pinned_arrays.pop, id(array))
            self._pinned_arrays[id(array)] = address, weakref.ref(array, forget)
        return address

    def _try_pinning(self, known: _Range, array: Array) -> None:
        room = min(_MOST_BYTES, limits.active.memory_bytes // _SHARE_OF_MEMORY)
        if self._account.size + array.nbytes <= room:
            try:
                self._pin(known, array)
            except (OSError, OverLimit, cl.Error) as error:
                _log.debug("a tensor is not pinned, and so is copied: %s", error)

    def _pin(self, known: _Range, array: Array) -> None:
        before = array.ctypes.data % mmap.PAGESIZE
        length = before + array.nbytes
        with ExitStack() as undo:
            undo.enter_context(Charge(length, "a client's pinned tensor", self._account))
            # With an old size of 0, the same pages are mapped once more.
            start = _libc.mremap(array.ctypes.data - before, 0, length, _MREMAP_MAYMOVE)
            if start == _MAP_FAILED:
                raise OSError(ctypes.get_errno(), "a pool cannot be mapped twice")
            undo.callback(_libc.munmap, start, length)
            pages = memoryview((ctypes.c_char * length).from_address(start))
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
            buffer = cl.Buffer(self._context, flags, hostbuf=pages)
            undo.callback(buffer.release)  # Before anything else can have the addresses.
            forking.keep_in_children(unpin := undo.pop_all())
        weakref.finalize(known, _unpin, unpin).atexit = False
        known.pinned_address = start + before


def _unpin(steps: ExitStack) -> None:
    if not forking.is_inherited():
        steps.close()
