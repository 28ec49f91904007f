"""Loads the drivers and makes a context on another thread. On a GPU that takes half a second.

pyopencl would hold the GIL all that time, so the slow calls go through ctypes. The thread does
nothing else, since it waits for the GIL after each call.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import pyopencl as cl

from nndriver.errors import DriverError
from nndriver_opencl.runtime import forking

_POINTER = ctypes.c_void_p

_preloads = weakref.WeakSet[Future[cl.Context | None]]()


def preload(candidates: Callable[[], list[cl.Device]]) -> Future[cl.Context | None]:
    """A context on the first candidate. A failure gives None, for the caller to meet again."""
    pool = ThreadPoolExecutor(1, "nndriver-opencl")
    _preloads.add(context := pool.submit(_first_context, candidates))
    pool.shutdown(wait=False)
    return context


def _first_context(candidates: Callable[[], list[cl.Device]]) -> cl.Context | None:
    with suppress(OSError, AttributeError, cl.Error, DriverError):
        forking.refuse_if_inherited()
        loader = ctypes.CDLL(cl._cl.__file__)  # The one that pyopencl is linked to.
        loader.clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint()))
        if devices := candidates():
            first = _POINTER(devices[0].int_ptr)
            loader.clCreateContext.restype = _POINTER
            if created := loader.clCreateContext(None, 1, ctypes.byref(first), None, None, None):
                forking.keep_in_children(context := cl.Context.from_int_ptr(created, False))
                return context
    return None


# A child would inherit the locks that a half-loaded driver holds.
os.register_at_fork(before=lambda: wait([*_preloads]))
