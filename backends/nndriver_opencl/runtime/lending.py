"""Gives pinned memory to a caller as its result, and knows when the caller has dropped it.

A forked child would share that memory with its parent, or not have it at all. So it gets a private
copy at the same address, and results behave as any other array.
"""

import ctypes
import mmap
import os
import threading
import weakref
from functools import partial

import numpy as np

from nndriver.model.types import Array

_MAP_FIXED = 0x10

_leases: dict[int, weakref.ref[Array]] = {}  # A WeakValueDictionary takes three times as long.
_snapshots = threading.local()


def whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def page_start(memory: Array) -> int:
    """The offset of its first whole page."""
    return int(-memory.ctypes.data % mmap.PAGESIZE)


def lease(pages: memoryview) -> Array:
    """An array that lives exactly as long as any view of it."""
    array = np.frombuffer(pages, np.uint8)
    _leases[id(array)] = weakref.ref(array, partial(_leases.pop, id(array)))
    return array


def _before_fork() -> None:
    held = (each() for each in [*_leases.values()])
    _snapshots.taken = [(each, each.copy()) for each in held if each is not None]


def _after_fork_in_parent() -> None:
    _snapshots.taken = []


def _after_fork_in_child() -> None:
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for array, snapshot in _snapshots.taken:
        remap(array.ctypes.data, array.size, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)
        array[:] = snapshot
    _snapshots.taken = []
    _leases.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
