"""Copies large arrays with the C library that shares that among cores, if it has been built."""

import ctypes
import os
from typing import Any

import numpy as np

from nndriver.libraries import COPY_LIBRARY
from nndriver.model.types import Array

_MOST_THREADS = min(len(os.sched_getaffinity(0)), 12)
_BYTES_FOR_A_THREAD = 2**20
_LEAST_BYTES = 384 * 2**10  # For less, the call costs more than it saves.

_copy: Any = None
if COPY_LIBRARY.exists():
    _copy = ctypes.CDLL(str(COPY_LIBRARY)).nndriver_copy
    _copy.argtypes = [*[ctypes.c_void_p] * 2, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]


class Upload(ctypes.Structure):
    """The address of clEnqueueWriteBuffer, and where a copy's bytes go next."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("write", "queue", "buffer")),
        ("offset", ctypes.c_size_t),
    )


def suits_library(target: Array, source: Array) -> bool:
    """The target must be contiguous."""
    if target.nbytes < _LEAST_BYTES or _copy is None or not source.flags.c_contiguous:
        return False
    return source.dtype == target.dtype and source.size == target.size


def copy_by_library(target: Array, source: Array, upload: Upload | None = None) -> int:
    """It gives OpenCL's status for the upload, which is only enqueued."""
    size = target.nbytes
    threads = min(size // _BYTES_FOR_A_THREAD, _MOST_THREADS)
    where = upload and ctypes.byref(upload)
    return int(_copy(target.ctypes.data, source.ctypes.data, size, threads, where))


def copy_of(view: Array) -> Array:
    if view.nbytes < 2 * _BYTES_FOR_A_THREAD or not suits_library(view, view):
        return view.copy()
    copy_by_library(array := np.empty_like(view), view)
    return array
