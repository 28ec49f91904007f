"""Host memory that kernels read and write directly, where NVIDIA's driver allows that.

A copy command waits for the last kernel on another engine of the GPU. A kernel that copies follows
it on the same one, and its result is in the host's memory 5 to 10 µs sooner.
"""

import ctypes
import weakref
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, cast

import numpy as np
import pyopencl as cl

from nndriver.model.types import Array
from nndriver_opencl.building.compiler import Compiler
from nndriver_opencl.kernels.frames import VECTOR_BYTES
from nndriver_opencl.planning.plan import Plan
from nndriver_opencl.runtime.enqueue import launcher
from nndriver_opencl.runtime.lending import whole_pages
from nndriver_opencl.runtime.memory import address_of, mapped_bytes

MOST_FETCHED_BYTES, MOST_COPIED_BYTES = 2**21, 2**22
"""Of inputs and of outputs. Beyond these, the copy engine is about as quick as a kernel."""
_MOST_BUS_BYTES = 2**15

_EXTENSION = "cl_nv_create_buffer"
_ON_HOST_AND_PINNED = 0b11  # CL_MEM_LOCATION_HOST_NV | CL_MEM_PINNED_NV
_GROUP_SIZE = 256
_SOURCE = """
__kernel void to_host(
    const __global uint4* source, __global uint4* target, ulong start, ulong first, ulong count)
{
    const uint each = get_global_id(0);
    if (each < count) target[first + each] = source[start + each];
}
"""
_POINTER, _FLAGS = ctypes.c_void_p, ctypes.c_uint64
_CreateBuffer = ctypes.CFUNCTYPE(
    _POINTER, _POINTER, _FLAGS, _FLAGS, ctypes.c_size_t, _POINTER, _POINTER
)


class HostBuffer(NamedTuple):
    buffer: cl.Buffer
    memory: Array


class Place(NamedTuple):
    """Where tensors lie in a buffer on the host."""

    buffer: cl.Buffer
    offset: int


@cache
def _buffer_creator(platform: int) -> Callable[..., int | None]:
    find = ctypes.CDLL(cl._cl.__file__).clGetExtensionFunctionAddressForPlatform
    find.restype, find.argtypes = _POINTER, [_POINTER, ctypes.c_char_p]
    return _CreateBuffer(find(platform, b"clCreateBufferNV"))


def _buffer_on_host(queue: cl.CommandQueue, size: int) -> cl.Buffer | None:
    create, flags = _buffer_creator(queue.device.platform.int_ptr), cl.mem_flags.READ_WRITE
    created = create(queue.context.int_ptr, flags, _ON_HOST_AND_PINNED, size, None, None)
    return cast(cl.Buffer, cl.MemoryObject.from_int_ptr(created, False)) if created else None


class ZeroCopy:
    """Allocates that memory, and knows which arrays lie in it."""

    def __init__(self, compiler: Compiler) -> None:
        self._program = compiler.programs([_SOURCE])[_SOURCE]
        self._allocations: dict[int, tuple[cl.Buffer, int]] = {}
        """The buffer and the address of each, by the `id` of its memory."""

    def allocate(
        self, queue: cl.CommandQueue, size: int, subject: str = "the inputs and outputs of a run"
    ) -> HostBuffer | None:
        """Zeros. None if the driver has no more such memory."""
        if (buffer := _buffer_on_host(queue, whole_pages(max(size, 1)))) is None:
            return None
        memory = mapped_bytes(queue, buffer, subject)
        self._allocations[id(memory)] = buffer, memory.ctypes.data
        weakref.finalize(memory, self._allocations.pop, id(memory)).atexit = False
        return HostBuffer(buffer, memory)

    def place_of(self, array: Array) -> Place | None:
        """A contiguous array's buffer and offset, if a kernel can read it as whole vectors."""
        if not (found := self._allocations.get(id(array.base))):
            return None
        offset = address_of(array) - found[1]
        return None if offset % VECTOR_BYTES else Place(found[0], offset)

    def copier(
        self,
        queue: cl.CommandQueue,
        source: cl.Buffer,
        start: int,
        target: cl.Buffer,
        first: int,
        size: int,
    ) -> Callable[[], None]:
        """A function that copies those bytes from `start` to `first`, and waits for the queue."""
        kernel, count = cl.Kernel(self._program, "to_host"), -(-size // VECTOR_BYTES)
        vectors = np.array([start // VECTOR_BYTES, first // VECTOR_BYTES, count], np.uint64)
        kernel.set_args(source, target, *vectors)
        launch = launcher(queue, kernel, -(-count // _GROUP_SIZE), _GROUP_SIZE)

        def copy() -> None:
            launch()
            queue.finish()

        return copy


def runs_in_host_memory(plan: Plan) -> bool:
    """One small kernel is quicker on the host's memory than with a copy before and after it."""
    if len(plan.launches) != 1 or plan.launches[0].awaited or plan.variables:
        return False
    return plan.launches[0].groups * plan.arena_size <= _MOST_BUS_BYTES  # Each may read it all.


def find_zero_copy(queue: cl.CommandQueue, compiler: Compiler) -> ZeroCopy | None:
    """OpenCL does not promise that kernels and the host see each other's stores, so this tries."""
    if _EXTENSION not in queue.device.extensions.split():
        return None
    try:
        zero_copy = ZeroCopy(compiler)
        source, target = (zero_copy.allocate(queue, VECTOR_BYTES) for _ in range(2))
        if not (source and target):
            return None
        copy = zero_copy.copier(queue, source.buffer, 0, target.buffer, 0, VECTOR_BYTES)
        for value in (1, 2):
            source.memory.fill(value)
            copy()
            if not (target.memory[:VECTOR_BYTES] == value).all():
                return None
    except cl.Error:
        return None
    return zero_copy
