"""The commands of every run, sent to OpenCL directly.

pyopencl asks for an event with each, which costs the driver time, and gives up the GIL for a write,
whose handover to another thread costs more than the call.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import pyopencl as cl

from nndriver.model.types import Array
from nndriver_opencl.runtime.copying import Fetch, Signals, Upload, copier_for, copy_by_library
from nndriver_opencl.runtime.memory import address_of

_POINTER, _SIZE, _UINT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint


def _check(status: int, function: Any, arguments: object) -> None:
    if status:
        record = cl._cl._ErrorRecord(function.__name__, status, "")
        raise cl.RuntimeError(record)


def _function(name: str, *arguments: Any) -> Any:
    """As the dynamic linker finds it for pyopencl: a preloaded one, such as Oclgrind's, first."""
    found = getattr(ctypes.PyDLL(None), name, None) or getattr(ctypes.PyDLL(cl._cl.__file__), name)
    found.argtypes, found.errcheck = [*arguments, _UINT, _POINTER, _POINTER], _check
    return found


_write = _function("clEnqueueWriteBuffer", _POINTER, _POINTER, _UINT, _SIZE, _SIZE, _POINTER)
_read = _function("clEnqueueReadBuffer", _POINTER, _POINTER, _UINT, _SIZE, _SIZE, _POINTER)
_launch = _function("clEnqueueNDRangeKernel", _POINTER, _POINTER, _UINT, *[_POINTER] * 3)

Transfer = Callable[[int, int, int], None]
"""Takes an offset in a buffer, a size, and the address of memory that must outlast the transfer."""


def _transfer(function: Any, queue: cl.CommandQueue, buffer: cl.Buffer) -> Transfer:
    return lambda offset, size, address: function(
        queue.int_ptr, buffer.int_ptr, False, offset, size, address, 0, None, None
    )


writer, reader = partial(_transfer, _write), partial(_transfer, _read)


def staging_writer(
    queue: cl.CommandQueue, buffer: cl.Buffer
) -> Callable[[int, Array, Array], None]:
    """Takes an offset, pinned memory, and an array that suits the library, to go through that."""
    upload = Upload(ctypes.cast(_write, _POINTER), queue.int_ptr, buffer.int_ptr)

    def write(offset: int, staging: Array, source: Array) -> None:
        upload.offset = offset
        _check(copy_by_library(staging, source, upload), _write, ())

    return write


def staging_launcher(
    queue: cl.CommandQueue,
    kernel: cl.Kernel,
    sizes: tuple[tuple[int], tuple[int]],
    staging: Array,
    signals: Signals,
) -> Callable[[Array], None]:
    """Takes an array like `staging`, and copies it there while it launches the kernel."""
    (whole,), (group,) = sizes
    fetch = Fetch(ctypes.cast(_launch, _POINTER), queue.int_ptr, kernel.int_ptr, whole, group)
    copy = copier_for(fetch, staging, signals)

    def launch_and_copy(source: Array) -> None:
        if status := copy(address_of(source)):
            _check(status, _launch, ())

    return launch_and_copy


def launcher(
    queue: cl.CommandQueue, kernel: cl.Kernel, groups: int, group_size: int
) -> Callable[[], object]:
    whole, group = (ctypes.byref(_SIZE(each)) for each in (groups * group_size, group_size))
    return lambda: _launch(queue.int_ptr, kernel.int_ptr, 1, None, whole, group, 0, None, None)
