"""Copies large arrays in several threads, since one core is far slower than a GPU's bus."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import TypeVar

import numpy as np

from nndriver.model.types import Array

_Result = TypeVar("_Result")

_MOST_THREADS = min(len(os.sched_getaffinity(0)), 6)  # More only wait for Python's lock.
_BYTES_PER_THREAD = 2**20
_COPIERS = ThreadPoolExecutor(_MOST_THREADS, "nndriver-copy")

LEAST_SHARED_BYTES = 2 * _BYTES_PER_THREAD


def in_parts(array: Array, work: Callable[[int, int], _Result]) -> list[_Result]:
    """Calls `work` on ranges of the array's elements, in several threads if it is large."""
    count = max(min(array.nbytes // _BYTES_PER_THREAD, _MOST_THREADS), 1)
    first, *rest = pairwise(array.size * each // count for each in range(count + 1))
    others = [_COPIERS.submit(work, *each) for each in rest]
    try:
        return [work(*first), *(each.result() for each in others)]
    finally:
        wait(others)


def copy_of(view: Array) -> Array:
    if view.nbytes < LEAST_SHARED_BYTES:
        return view.copy()
    array = np.empty_like(view)
    target, source = array.reshape(-1), view.reshape(-1)
    in_parts(array, lambda start, end: np.copyto(target[start:end], source[start:end]))
    return array
