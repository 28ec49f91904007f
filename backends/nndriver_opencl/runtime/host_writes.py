"""Has a kernel write a run's outputs straight into host memory, where NVIDIA's driver allows that.

A copy command waits for the last kernel on another engine of the GPU. A kernel that copies follows
it on the same one, and its result is in the host's memory 5 to 10 µs sooner.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import pyopencl as cl

from nndriver.model.types import Array
from nndriver_opencl.building.compiler import Compiler
from nndriver_opencl.runtime.memory import mapped_bytes, upload, zeroed_buffer

MOST_BYTES = 2**19
"""Beyond this, the copy engine is as quick."""

_EXTENSION = "cl_nv_create_buffer"
_ON_HOST_AND_PINNED = 0b11  # CL_MEM_LOCATION_HOST_NV | CL_MEM_PINNED_NV
_VECTOR_BYTES, _GROUP_SIZE = 16, 256
_SOURCE = """
__kernel void to_host(const __global uint4* arena, __global uint4* host, ulong start, uint count)
{
    const uint each = get_global_id(0);
    if (each < count) host[each] = arena[start + each];
}
"""
_POINTER, _FLAGS = ctypes.c_void_p, ctypes.c_uint64
_CreateBuffer = ctypes.CFUNCTYPE(
    _POINTER, _POINTER, _FLAGS, _FLAGS, ctypes.c_size_t, _POINTER, _POINTER
)


class HostWrites:
    def __init__(self, queue: cl.CommandQueue, compiler: Compiler) -> None:
        find = ctypes.CDLL(cl._cl.__file__).clGetExtensionFunctionAddressForPlatform
        find.restype, find.argtypes = _POINTER, [_POINTER, ctypes.c_char_p]
        self._create = _CreateBuffer(find(queue.device.platform.int_ptr, b"clCreateBufferNV"))
        self._program = compiler.programs([_SOURCE])[_SOURCE]

    def mirror(
        self, queue: cl.CommandQueue, arena: cl.Buffer, start: int, size: int
    ) -> tuple[Array, Callable[[], object]] | None:
        """Host memory, and a function that enqueues a copy of those bytes of the arena into it."""
        count = max(-(-size // _VECTOR_BYTES), 1)
        flags, whole = cl.mem_flags.READ_WRITE, count * _VECTOR_BYTES
        created = self._create(queue.context.int_ptr, flags, _ON_HOST_AND_PINNED, whole, None, None)
        if not created:
            return None
        buffer = cast(cl.Buffer, cl.Buffer.from_int_ptr(created, False))
        kernel = cl.Kernel(self._program, "to_host")
        kernel.set_args(arena, buffer, np.uint64(start // _VECTOR_BYTES), np.uint32(count))
        sizes = (-(-count // _GROUP_SIZE) * _GROUP_SIZE,), (_GROUP_SIZE,)
        memory = mapped_bytes(queue, buffer, "the outputs of a run")
        return memory, partial(cl.enqueue_nd_range_kernel, queue, kernel, *sizes)


def find_host_writes(queue: cl.CommandQueue, compiler: Compiler) -> HostWrites | None:
    """OpenCL does not promise that a kernel's stores reach a mapped buffer, so this tries it."""
    if _EXTENSION not in queue.device.extensions.split():
        return None
    try:
        writes, source = HostWrites(queue, compiler), zeroed_buffer(queue, _VECTOR_BYTES)
        if (mirror := writes.mirror(queue, source, 0, _VECTOR_BYTES)) is None:
            return None
        for value in (1, 2):
            upload(queue, source, 0, np.full(_VECTOR_BYTES, value, np.uint8))
            mirror[1]()
            queue.finish()
            if not (mirror[0] == value).all():
                return None
    except cl.Error:
        return None
    return writes
