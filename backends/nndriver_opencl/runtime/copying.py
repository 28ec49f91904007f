"""Copies large arrays in pieces and in several threads, since a core is slower than a GPU's bus."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from nndriver.model.types import Array

_MOST_THREADS = min(len(os.sched_getaffinity(0)), 4)  # More only wait for Python's lock.
_PIECE_BYTES = 1600 * 2**10
_COPIERS = ThreadPoolExecutor(_MOST_THREADS, "nndriver-copy")

LEAST_SPLIT_BYTES = 2 * _PIECE_BYTES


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
