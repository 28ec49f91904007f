"""Estimates the time of each tiling, and so picks the default."""

import math
import operator
from functools import lru_cache

from nndriver_opencl.kernels.syntax import ceil_div
from nndriver_opencl.kernels.tiling.layouts import (
    REGISTER_FILE,
    Layout,
    Product,
    Tiling,
    legal_layouts,
)
from nndriver_opencl.targets.hardware import Hardware


def workload_terms(layout: Layout, hardware: Hardware) -> list[float]:
    """The quantities that a GPU's time grows with."""
    shape, tiling = layout.shape, layout.tiling
    on_cores, sums, simd = tiling.tensor_cores, tiling.sums_per_thread, hardware.simd_width
    steps = layout.chunks * layout.turns
    products = steps * sums * tiling.slices_in_a_warp
    outputs = tiling.pixels * tiling.channel_quads
    finishes = ceil_div(outputs, layout.group_size) if layout.pixels_per_round else sums
    direct, staged_chunks = layout.is_direct, 0 if layout.is_direct else layout.chunks
    gathers = staged_chunks * layout.gathers
    gathered = tiling.pixels // layout.run * staged_chunks * layout.chunk_units / simd
    rounds = layout.pixels_per_round and ceil_div(tiling.pixels_per_thread, layout.pixels_per_round)
    loads = shape.loads_per_quad * (1 + layout.run) / 2
    warps = ceil_div(tiling.threads, simd)
    multiplying = [
        products * (not on_cores and not shape.bytewise),
        products * (not on_cores and shape.bytewise),
        products * on_cores,
        steps * tiling.pixels_per_thread / (2 if on_cores else 1),
        steps * tiling.quads_per_thread * layout.weight_loads,
        sums * bool(layout.pixels_per_round),
        staged_chunks,
        1,
    ]
    one_thread = [
        *multiplying,
        ceil_div(steps, layout.steps_ahead),
        gathers,
        gathers * loads,
        finishes,
        finishes * shape.bytewise,
        finishes * tiling.slices,
    ]
    depth_bytes = steps * tiling.slices * layout.step_quads * shape.weight_quad_bytes
    weight_lines = depth_bytes * tiling.channel_quads / 64
    late_lines = weight_lines * (1 - layout.steps_ahead / steps)  # After the wait for inputs.
    busy_share = min(layout.groups * shape.siblings / hardware.compute_units, 1)
    whole_group = [
        *(warps * count for count in multiplying),
        gathered,
        gathered * loads,
        gathered * loads * (not layout.rows_per_gather),
        outputs / simd,
        outputs / simd * shape.bytewise,
        weight_lines,
        depth_bytes * tiling.pixels / 256,
        tiling.pixels / tiling.channel_threads,
        1,
        direct * warps * steps * tiling.pixels_per_thread / 2 * tiling.slices_in_a_warp,
        direct,
        late_lines,
        direct * (weight_lines * busy_share) ** 2 / 1024,  # All groups share the cache's bandwidth.
        on_cores * warps * sums * bool(rounds),
        rounds,
        on_cores * sums * (not rounds),
        on_cores,
        tiling.slices_in_a_warp - 1,
    ]
    groups = ceil_div(layout.groups * shape.siblings, hardware.compute_units)
    together = 1
    if not shape.persistent:
        by_registers = REGISTER_FILE // (layout.registers * warps * simd)
        together = max(min(by_registers, 4 * hardware.local_bytes // layout.local_bytes, 24), 1)
    waves = max(groups / together, 1)
    waves, work = (each * hardware.spill_factor(layout.registers) for each in (waves, groups))
    return [*(waves * n for n in one_thread), *(work * n for n in whole_group)]


# Nanoseconds for each term, as benchmarks/fit_tiling.py finds them on an H100.
# The squared one is raised from 0.58, since few timed layers have weights enough to show it.
# They only rank tilings, so other GPUs use them too, on terms counted for their own record.
# fmt: off
LAUNCHED_NANOSECONDS = (
    8.42, 0, 0, 0, 1.95, 44.5, 0, 0, 34.7, 17.4, 9.86, 30.2, 0, 19.4,
    1.17, 0.425, 1.92, 0.431, 1.28, 0.837, 3.88, 0, 0, 1.88, 0.111, 0, 0, 0, 0.525, 0, 0,
    0, 0, 0, 0, 0, 0, 0, 0, 0,
)
PERSISTENT_NANOSECONDS = (
    5.76, 0, 3.17, 2.65, 11.7, 14, 118, 0, 102, 41.5, 9.79, 73.8, 76.6, 9.54,
    0.927, 0.893, 0.352, 0.14, 0.899, 2.92, 0, 0, 1.95, 0.993, 0, 0, 0, 0, 1.21, 1.28, 0,
    1.8, 7.99, 0.458, 2, 0.489, 216, 40.7, 63.3, 104,
)
# fmt: on


def coefficients(shape: Product) -> tuple[float, ...]:
    return PERSISTENT_NANOSECONDS if shape.persistent else LAUNCHED_NANOSECONDS


def _gpu_time(layout: Layout, hardware: Hardware) -> float:
    terms = workload_terms(layout, hardware)
    return math.fsum(map(operator.mul, terms, coefficients(layout.shape)))


def _cpu_time(layout: Layout, hardware: Hardware) -> float:
    """A core runs a group's threads in turn, so only the total work counts."""
    shape, tiling = layout.shape, layout.tiling
    steps = layout.chunks * layout.turns
    multiplying = tiling.threads * (steps * (2 + tiling.pixels_per_thread) + 4)
    gathering = tiling.pixels * shape.depth_quads * shape.loads_per_quad
    summing = 4 * tiling.threads * tiling.pixels_per_thread * (tiling.slices > 1)
    groups = ceil_div(layout.groups, hardware.compute_units)
    return groups * (multiplying + gathering + summing + 100)


def estimated_time(layout: Layout, hardware: Hardware) -> float:
    """It only ranks the layouts of one product."""
    return (_gpu_time if hardware.is_gpu else _cpu_time)(layout, hardware)


@lru_cache(4096)
def default_tiling(shape: Product, hardware: Hardware) -> Tiling:
    layouts = legal_layouts(shape, hardware)
    return min(layouts, key=lambda each: estimated_time(each, hardware)).tiling
