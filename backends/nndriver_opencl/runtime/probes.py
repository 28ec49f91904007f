"""Finds out what a device can do. A feature counts only once a kernel has computed with it."""

import logging
from dataclasses import replace
from typing import cast

import numpy as np
import pyopencl as cl

from nndriver.errors import DriverError, ErrorStatus
from nndriver_opencl.building.compiler import Compiler
from nndriver_opencl.kernels.rendering import render
from nndriver_opencl.targets.hardware import WARP, Hardware

_KERNEL = """
__kernel void probe(__global int* x)
{{
    int a = x[0], b = x[1], c = x[2];
    {}
    x[3] = c;
}}
"""
_INPUT, _RESULT = (0x01020304, 0x01010101, 32, 0), 42
_PLAIN = "c += (a & 15) + (b & 1) + 5;"
_LONG = "c += (int)((long)a * b >> 32 & 255) + 4;"
_LONG_LOOP = """
    for (int turn = 0; turn < 70000 * (b & 1); ++turn) ++((volatile __global int*)x)[3];
    c = x[3] - 70000 + 42;
"""
_PTX = """
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(a) : "l"((ulong)x));
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
"""
_TENSOR_CORES = """
    int d = 0, e = 0, f = 0;
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %4, %4, %4}, {%5, %5}, {%0, %1, %2, %3};"
        : "+r"(c), "+r"(d), "+r"(e), "+r"(f) : "r"(a), "r"(b));
    c -= 70;
"""
# These call the prelude, so they try the very functions that kernels will use.
_SIGNED_BYTES = "c = dot_bytes(~a, b, c) + dot_bytes(~a, ~b, -4);"
_HALF_TIES_AND_SUBNORMALS = """
    c += (to_half(c * 64 + 1) == 0x6800) + (to_half(c * 64 + 3) == 0x6802);
    c += (to_half(0x1p-24f * (a & 15)) == 4) + (from_half(b & 1) == 0x1p-24f) + 6;
"""
_SUM_OF_GROUP = """
    __local float parts[{0}];
    c = group_sum(get_local_id(0) + 1, parts) == {0} * ({0} + 1) / 2 ? 42 : 0;
    if (get_local_id(0)) return;
"""
_DOT_PRODUCTS = ("cl_khr_integer_dot_product", "cl_arm_integer_dot_product_int8")
_SUBGROUPS = ("cl_khr_subgroups", "cl_intel_subgroups")

_log = logging.getLogger(__name__)


class _Prober:
    def __init__(self, queue: cl.CommandQueue, compiler: Compiler) -> None:
        self._queue, self._compiler = queue, compiler

    def kernel(self, statements: str, hardware: Hardware | None = None) -> cl.Kernel:
        prelude = render("prelude", hardware=hardware) if hardware else ""
        source = prelude + _KERNEL.format(statements)
        return cl.Kernel(self._compiler.programs([source])[source], "probe")

    def computes(self, statements: str, hardware: Hardware | None = None, threads: int = 1) -> bool:
        values, queue = np.array(_INPUT, np.int32), self._queue
        try:
            kernel = self.kernel(statements, hardware)
            buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
            kernel.set_arg(0, buffer)
            cl.enqueue_nd_range_kernel(queue, kernel, (threads,), (threads,))
            cl.enqueue_copy(queue, values, buffer)
        except cl.Error:
            return False
        return bool(values[3] == _RESULT)


def largest_group(kernel: cl.Kernel, device: cl.Device) -> int:
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))


def probe(queue: cl.CommandQueue, compiler: Compiler, is_gpu: bool) -> Hardware:
    device, prober = queue.device, _Prober(queue, compiler)
    if not prober.computes(_PLAIN):
        raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "it cannot build and run a kernel")
    if not prober.computes(_LONG):  # The embedded profile makes them optional.
        raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "it has no 64-bit integers")
    if not is_gpu and not prober.computes(_LONG_LOOP):  # Mesa's llvmpipe stops at 65,535 turns.
        _log.warning("%s ends long loops early, so large layers can be wrong", device.name.strip())
    hardware = Hardware(
        is_gpu=is_gpu,
        compute_units=device.max_compute_units,
        max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        parameter_bytes=device.max_parameter_size,
        buffer_bytes=device.max_mem_alloc_size,
        divides_exactly=compiler.divides_exactly,
    )
    extensions = device.extensions.split()
    if "cl_nv_device_attribute_query" in extensions and prober.computes(_PTX):
        return replace(
            hardware,
            has_ptx=True,
            has_tensor_cores=prober.computes(_TENSOR_CORES, threads=WARP),
            resident_groups=device.max_compute_units,
        )
    return _with_extensions(
        _with_widths(hardware, prober.kernel(_PLAIN), device), prober, extensions
    )


def _with_widths(hardware: Hardware, kernel: cl.Kernel, device: cl.Device) -> Hardware:
    preferred = cl.kernel_work_group_info.PREFERRED_WORK_GROUP_SIZE_MULTIPLE
    largest = min(hardware.max_group_size, largest_group(kernel, device))
    # A CPU's driver answers with the width of its vectorizer, which is no group of threads.
    width = cast(int, kernel.get_work_group_info(preferred, device)) if hardware.is_gpu else WARP
    return replace(hardware, max_group_size=largest, simd_width=min(width, largest))


def _with_extensions(hardware: Hardware, prober: _Prober, extensions: list[str]) -> Hardware:
    size = hardware.reducing_group_size
    trials = [
        ({"has_half": True}, "cl_khr_fp16", _HALF_TIES_AND_SUBNORMALS, 1),
        *(({"dot_extension": name}, name, _SIGNED_BYTES, 1) for name in _DOT_PRODUCTS),
        *(({"subgroup_extension": x}, x, _SUM_OF_GROUP.format(size), size) for x in _SUBGROUPS),
    ]
    for feature, extension, statements, threads in trials:
        if extension in extensions:
            trial = replace(hardware, **feature)  # type: ignore[arg-type]
            hardware = trial if prober.computes(statements, trial, threads) else hardware
    return hardware
