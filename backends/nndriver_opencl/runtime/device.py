"""One OpenCL device, and its errors as the driver's."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyopencl as cl

from nndriver.backend.contract import DeviceType
from nndriver.backend.weights import WeightStore
from nndriver.errors import DriverError, ErrorStatus
from nndriver_opencl.building.cache import Cache
from nndriver_opencl.building.compiler import Compiler
from nndriver_opencl.runtime import forking
from nndriver_opencl.runtime.memory import upload
from nndriver_opencl.runtime.pinned_pools import PinnedPools
from nndriver_opencl.runtime.probes import probe
from nndriver_opencl.runtime.zero_copy import find_zero_copy
from nndriver_opencl.targets.hardware import ALIGNMENT

_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)

# NVIDIA's compiler leaves a note in the log of every successful build.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


def as_driver_error(error: cl.Error) -> DriverError:
    if error.code in _OUT_OF_MEMORY:
        return DriverError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, f"OpenCL: {error}")
    if error.code == cl.status_code.INVALID_BUFFER_SIZE:
        return DriverError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, f"OpenCL: {error}")
    return DriverError(ErrorStatus.GENERAL_FAILURE, f"OpenCL: {error}")


@contextmanager
def driver_errors() -> Iterator[None]:
    """Surrounds any use of OpenCL, so that every failure is a DriverError."""
    forking.refuse_if_inherited()
    try:
        yield
    except cl.Error as error:
        raise as_driver_error(error) from error


class OpenCLDevice:
    """A context on one device, with its compiler and its weight store."""

    def __init__(self, device: cl.Device, cache: Cache, context: cl.Context | None = None) -> None:
        forking.keep_in_children(self)
        self.name = device.name.strip()
        self.type = type_of(device)
        self.context = context or cl.Context([device])
        self.queue = cl.CommandQueue(self.context)
        """For short jobs outside any run."""
        self.compiler = Compiler(self.context, cache)
        self.weights = WeightStore[cl.Buffer](
            partial(cl.Buffer, self.context, cl.mem_flags.READ_ONLY),
            partial(upload, self.queue),
            ALIGNMENT,
        )
        self.whole_device = threading.Lock()
        """Two persistent kernels at once could each hold half of it, and wait for the rest."""
        self.hardware = probe(self.queue, self.compiler, is_gpu=self.type is not DeviceType.CPU)
        self.zero_copy = find_zero_copy(self.queue, self.compiler)
        self.pinned_pools = PinnedPools(self.context) if self.zero_copy else None

    def check_buffer(self, size: int, subject: str) -> None:
        if size > self.hardware.buffer_bytes:
            raise DriverError(
                ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
                f"{subject} would take a buffer of {size} bytes, and the largest that {self.name} "
                f"allows is {self.hardware.buffer_bytes}",
            )

    def is_lost(self) -> bool:
        if forking.is_inherited():
            return True
        try:
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, 8)
            cl.enqueue_copy(self.queue, buffer, np.zeros(1))
            self.queue.finish()
        except cl.Error as error:
            return error.code not in _OUT_OF_MEMORY
        return False


def type_of(device: cl.Device) -> DeviceType:
    if device.type & cl.device_type.CPU:  # First, because a simulator claims every type.
        return DeviceType.CPU
    return DeviceType.GPU if device.type & cl.device_type.GPU else DeviceType.ACCELERATOR
