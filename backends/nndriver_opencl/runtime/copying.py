"""Copies arrays with the C library that shares that among cores, if it has been built."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nndriver.cores import usable_cores
from nndriver.libraries import COPY_LIBRARY
from nndriver.model.types import Array
from nndriver_opencl.kernels.frames import PIECE_BYTES, SIGNAL_BYTES

_MOST_THREADS = min(usable_cores(), 12)
_SPINNING_HELPERS = 3 if _MOST_THREADS >= 8 else 0
_BYTES_FOR_A_THREAD = 2**20
_LEAST_BYTES = 384 * 2**10  # For less, the call costs more than it saves.

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_library: Any = None
if COPY_LIBRARY.exists():
    _library = ctypes.CDLL(str(COPY_LIBRARY))
    _library.nndriver_copy.argtypes = [_POINTER, _POINTER, _SIZE, ctypes.c_int, _POINTER]
    _library.nndriver_launch_and_copy.argtypes = [_POINTER, _POINTER]
    _library.nndriver_await.argtypes = [_POINTER]


class Upload(ctypes.Structure):
    """The address of clEnqueueWriteBuffer, and where a copy's bytes go next."""

    _fields_ = (
        *((name, _POINTER) for name in ("write", "queue", "buffer")),
        ("offset", _SIZE),
    )


class Signals(ctypes.Structure):
    """A word for each piece, which gets a transfer's number once the piece is in host memory.

    `number` is that of the last transfer that was launched.
    """

    _fields_ = (
        ("words", _POINTER),
        ("stride", _SIZE),
        ("count", _SIZE),
        ("number", ctypes.c_uint32),
    )

    def __init__(self, memory: Array, count: int) -> None:
        super().__init__(memory.ctypes.data, SIGNAL_BYTES // 4, count)
        self._memory, self._address = memory, ctypes.addressof(self)

    def arrive(self) -> bool:
        """Spins until they are all set. False if that takes over a few milliseconds."""
        return bool(_library.nndriver_await(self._address))


class Fetch(ctypes.Structure):
    """The address of clEnqueueNDRangeKernel, a kernel that fetches a tensor, and from where."""

    _fields_ = (
        *((name, _POINTER) for name in ("launch", "queue", "kernel")),
        *((name, _SIZE) for name in ("whole", "group", "size", "piece", "helpers")),
        *((name, _POINTER) for name in ("target", "signals")),
    )


def has_library() -> bool:
    return _library is not None


def copier_for(fetch: Fetch, target: Array, signals: Signals) -> Callable[[int], int]:
    """Takes the address of the source, and gives OpenCL's status for the launch."""
    fetch.size, fetch.piece, fetch.helpers = target.nbytes, PIECE_BYTES, _SPINNING_HELPERS
    fetch.target, fetch.signals = target.ctypes.data, ctypes.addressof(signals)
    return partial(_library.nndriver_launch_and_copy, ctypes.byref(fetch))


def is_copied_as_bytes(target: Array, source: Array) -> bool:
    """The target must be contiguous."""
    return source.flags.c_contiguous and source.dtype == target.dtype and source.size == target.size


def suits_library(target: Array, source: Array) -> bool:
    return target.nbytes >= _LEAST_BYTES and has_library() and is_copied_as_bytes(target, source)


def copy_by_library(target: Array, source: Array, upload: Upload | None = None) -> int:
    """It gives OpenCL's status for the upload, which is only enqueued."""
    size = target.nbytes
    threads = min(size // _BYTES_FOR_A_THREAD, _MOST_THREADS)
    where = upload and ctypes.byref(upload)
    return int(_library.nndriver_copy(target.ctypes.data, source.ctypes.data, size, threads, where))


def copy_of(view: Array) -> Array:
    if view.nbytes < 2 * _BYTES_FOR_A_THREAD or not suits_library(view, view):
        return view.copy()
    copy_by_library(array := np.empty_like(view), view)
    return array
