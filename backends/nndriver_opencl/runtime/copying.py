"""Copies large arrays in pieces and in several threads, since a core is slower than a GPU's bus."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from nndriver.libraries import COPY_LIBRARY
from nndriver.model.types import Array

_MOST_THREADS = min(len(os.sched_getaffinity(0)), 4)  # More only wait for Python's lock.
_PIECE_BYTES = 1600 * 2**10
_COPIERS = ThreadPoolExecutor(_MOST_THREADS, "nndriver-copy")

LEAST_SPLIT_BYTES = 2 * _PIECE_BYTES

_LEAST_UNCACHED_BYTES = 384 * 2**10  # For less, the call costs more than it saves.
_copy_uncached: Callable[[int, int, int], object] = ctypes.memmove
if COPY_LIBRARY.exists():
    _signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    _copy_uncached = _signature(("nndriver_copy_uncached", ctypes.CDLL(str(COPY_LIBRARY))))


def stage(target: Array, source: Array) -> None:
    """Fills contiguous memory that a GPU reads next."""
    size = target.nbytes
    is_plain = size >= _LEAST_UNCACHED_BYTES and source.flags.c_contiguous
    if is_plain and (source.dtype, source.nbytes) == (target.dtype, size):
        _copy_uncached(target.ctypes.data, source.ctypes.data, size)
    else:
        target[...] = source


def in_pieces(array: Array, work: Callable[[int, int], None]) -> None:
    """Calls `work` on ranges of the array's elements.

    Each thread takes the next piece when it is free, since some take long to wake.
    """
    size, nbytes = array.size, array.nbytes
    count = -(-nbytes // _PIECE_BYTES)
    numbers = iter(range(count))

    def take_pieces() -> None:
        for each in numbers:
            work(size * each // count, size * (each + 1) // count)

    threads = min(nbytes // _PIECE_BYTES, _MOST_THREADS)
    others = [_COPIERS.submit(take_pieces) for _ in range(threads - 1)]
    try:
        take_pieces()
    finally:
        wait(others := [each for each in others if not each.cancel()])
    for each in others:
        each.result()


def copy_of(view: Array) -> Array:
    if view.nbytes < LEAST_SPLIT_BYTES:
        return view.copy()
    array = np.empty_like(view)
    target, source = array.reshape(-1), view.reshape(-1)
    in_pieces(array, lambda start, end: np.copyto(target[start:end], source[start:end]))
    return array
