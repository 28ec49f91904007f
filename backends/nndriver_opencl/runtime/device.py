"""Finds an OpenCL device that works, and what it can do."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyopencl as cl

from nndriver.backend.contract import DEVICE_VARIABLE, DeviceType
from nndriver.backend.weights import WeightStore
from nndriver.errors import DriverError, ErrorStatus, require
from nndriver_opencl.building.cache import NO_CACHE, Cache
from nndriver_opencl.building.compiler import Compiler
from nndriver_opencl.kernels.tiling.layouts import WARP
from nndriver_opencl.runtime import forking
from nndriver_opencl.runtime.memory import upload
from nndriver_opencl.runtime.zero_copy import find_zero_copy
from nndriver_opencl.targets.hardware import ALIGNMENT, Hardware

_HOW_TO_INSTALL = (
    "Install your GPU vendor's OpenCL driver (on Debian: nvidia-opencl-icd, intel-opencl-icd or "
    "mesa-opencl-icd), or for OpenCL on the CPU run: sudo apt-get install pocl-opencl-icd"
)
_PROBE = "__kernel void probe(__global int* x) {{ int a = x[0], b = x[1], c = x[2]; {} x[3] = c; }}"
_PROBE_INPUT = (0x01020304, 0x01010101, 32, 0)
_PLAIN_PROBE = "c += (a & 15) + (b & 1) + 5;"
_PTX_PROBE = """
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(a) : "l"((ulong)x));
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
"""
_TENSOR_CORE_PROBE = """
    int d = 0, e = 0, f = 0;
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %4, %4, %4}, {%5, %5}, {%0, %1, %2, %3};"
        : "+r"(c), "+r"(d), "+r"(e), "+r"(f) : "r"(a), "r"(b));
    c -= 70;
"""
_PROBE_RESULT = 42
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)

# NVIDIA's compiler leaves a note in the log of every successful build.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


def as_driver_error(error: cl.Error) -> DriverError:
    if error.code in _OUT_OF_MEMORY:
        return DriverError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, f"OpenCL: {error}")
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

    def __init__(self, device: cl.Device, cache: Cache) -> None:
        forking.keep_in_children(self)
        self.name = device.name.strip()
        self.type = _type_of(device)
        self.context = cl.Context([device])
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
        if not self._computes(_PLAIN_PROBE):
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "it cannot build and run a kernel")
        is_nvidia = "cl_nv_device_attribute_query" in device.extensions
        has_ptx = is_nvidia and self._computes(_PTX_PROBE)
        self.zero_copy = find_zero_copy(self.queue, self.compiler)
        self.hardware = Hardware(
            is_gpu=self.type is not DeviceType.CPU,
            compute_units=device.max_compute_units,
            max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            local_bytes=device.local_mem_size,
            has_ptx=has_ptx,
            has_tensor_cores=has_ptx and self._computes(_TENSOR_CORE_PROBE, threads=WARP),
            resident_groups=device.max_compute_units if has_ptx else 0,
            parameter_bytes=device.max_parameter_size,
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

    def _computes(self, statements: str, threads: int = 1) -> bool:
        values, source = np.array(_PROBE_INPUT, np.int32), _PROBE.format(statements)
        try:
            kernel = cl.Kernel(self.compiler.programs([source])[source], "probe")
            buffer = cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
            kernel.set_arg(0, buffer)
            cl.enqueue_nd_range_kernel(self.queue, kernel, (threads,), (threads,))
            cl.enqueue_copy(self.queue, values, buffer)
        except cl.Error:
            return False
        return bool(values[3] == _PROBE_RESULT)


def _type_of(device: cl.Device) -> DeviceType:
    if device.type & cl.device_type.CPU:  # First, because a simulator claims every type.
        return DeviceType.CPU
    return DeviceType.GPU if device.type & cl.device_type.GPU else DeviceType.ACCELERATOR


def _listed_devices() -> list[cl.Device]:
    forking.refuse_if_inherited()
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # What the loader answers when no driver is installed.
        return []
    forking.note_drivers_loaded()
    devices = []
    for platform in platforms:
        try:
            devices += platform.get_devices()
        except cl.Error:  # A driver whose hardware is absent.
            continue
    return devices


def _ranked_devices() -> list[cl.Device]:
    return sorted(
        _listed_devices(), key=lambda d: (_type_of(d) is DeviceType.CPU, -d.max_compute_units)
    )


def _like(device: cl.Device, devices: list[cl.Device]) -> list[cl.Device]:
    """Of one driver and type, so that a laptop's small GPU is no peer of its large one."""
    return [d for d in devices if (d.platform, _type_of(d)) == (device.platform, _type_of(device))]


def count_peers(found: OpenCLDevice) -> int:
    """1 where the user has chosen a device, or the best one does not work."""
    devices = _ranked_devices()
    if os.environ.get(DEVICE_VARIABLE) or found.context.devices != devices[:1]:
        return 1
    return len(_like(devices[0], devices))


def find_device(cache: Cache = NO_CACHE) -> OpenCLDevice:
    """The best device that passes a probe: a GPU before a CPU, and the largest first."""
    faults, devices = [], _ranked_devices()
    if devices and (chosen := os.environ.get(DEVICE_VARIABLE)):
        like = _like(devices[0], devices)
        require(
            chosen.isdecimal() and int(chosen) < len(like),
            f"{DEVICE_VARIABLE} must be from 0 to {len(like) - 1} here, not {chosen!r}",
        )
        devices = [like[int(chosen)]]
    for device in devices:
        try:
            return OpenCLDevice(device, cache)
        except (cl.Error, DriverError) as error:
            faults.append(f"{device.name.strip()}: {error}")
    problem = f"works ({'; '.join(faults)})" if faults else "was found"
    raise DriverError(
        ErrorStatus.DEVICE_UNAVAILABLE, f"no OpenCL device {problem}. {_HOW_TO_INSTALL}"
    )
