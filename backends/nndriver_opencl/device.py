"""Finds an OpenCL device that works, and builds programs for it."""

import os
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import pyopencl as cl

from nndriver.errors import DriverError, ErrorStatus
from nndriver.runtime.backend import DeviceType
from nndriver_opencl.hardware import Hardware

_HOW_TO_INSTALL = (
    "Install your GPU vendor's OpenCL driver (on Debian: nvidia-opencl-icd, intel-opencl-icd or "
    "mesa-opencl-icd), or for OpenCL on the CPU run: sudo apt-get install pocl-opencl-icd"
)
_CACHED_PROGRAMS = 1024
_PROBE = "__kernel void probe(__global int* x) {{ int a = x[0], b = x[1], c = x[2]; {} x[0] = c; }}"
_PROBE_INPUT = (0x01020304, 0x01010101, 32)
_PLAIN_PROBE = "c += (a & 15) + (b & 1) + 5;"
_DP4A_PROBE = 'asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));'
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


class OpenCLDevice:
    def __init__(self, device: cl.Device) -> None:
        self.name = device.name.strip()
        self.type = _type_of(device)
        self.context = cl.Context([device])
        self._options = ["-cl-std=CL1.2", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._program = lru_cache(_CACHED_PROGRAMS)(self._build)
        if not self._computes(_PLAIN_PROBE):
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "it cannot build and run a kernel")
        self.hardware = Hardware(
            is_gpu=self.type is not DeviceType.CPU,
            compute_units=device.max_compute_units,
            max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            local_bytes=device.local_mem_size,
            has_dp4a="cl_nv_device_attribute_query" in device.extensions
            and self._computes(_DP4A_PROBE),
        )

    def programs(self, sources: Iterable[str]) -> dict[str, cl.Program]:
        distinct = list(dict.fromkeys(sources))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as builders:
            return dict(zip(distinct, builders.map(self._program, distinct), strict=True))

    def _build(self, source: str) -> cl.Program:
        program = cl.Program(self.context, source)
        program.build(self._options)
        return program

    def _computes(self, statement: str) -> bool:
        values = np.array(_PROBE_INPUT, np.int32)
        try:
            kernel = cl.Kernel(self._build(_PROBE.format(statement)), "probe")
            queue = cl.CommandQueue(self.context)
            buffer = cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
            kernel.set_arg(0, buffer)
            cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
            cl.enqueue_copy(queue, values, buffer)
        except cl.Error:
            return False
        return bool(values[0] == _PROBE_RESULT)


def _type_of(device: cl.Device) -> DeviceType:
    if device.type & cl.device_type.CPU:  # First, because a simulator claims every type.
        return DeviceType.CPU
    return DeviceType.GPU if device.type & cl.device_type.GPU else DeviceType.ACCELERATOR


def _listed_devices() -> list[cl.Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # What the loader answers when no driver is installed.
        return []
    devices = []
    for platform in platforms:
        try:
            devices += platform.get_devices()
        except cl.Error:  # A driver whose hardware is absent.
            continue
    return devices


def find_device() -> OpenCLDevice:
    """The best device that passes a probe: a GPU before a CPU, and the largest first."""
    faults = []
    for device in sorted(
        _listed_devices(), key=lambda d: (_type_of(d) is DeviceType.CPU, -d.max_compute_units)
    ):
        try:
            return OpenCLDevice(device)
        except (cl.Error, DriverError) as error:
            faults.append(f"{device.name.strip()}: {error}")
    problem = f"works ({'; '.join(faults)})" if faults else "was found"
    raise DriverError(
        ErrorStatus.DEVICE_UNAVAILABLE, f"no OpenCL device {problem}. {_HOW_TO_INSTALL}"
    )
