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

_UNHINDERED_LINES = 2048


def workload_terms(layout: Layout, hardware: Hardware) -> list[float]:
    """The quantities that a GPU's time grows with."""
    shape, tiling = layout.shape, layout.tiling
    on_cores, sums, simd = tiling.tensor_cores, tiling.sums_per_thread, hardware.simd_width
    steps = layout.chunks * layout.turns
    products = steps * sums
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
    share_of_device = layout.groups * shape.siblings / hardware.compute_units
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
        direct * warps * steps * tiling.pixels_per_thread / 2,
        direct,
        late_lines,
        late_lines * min(share_of_device, 1),
        on_cores * warps * sums * bool(rounds),
        rounds,
        on_cores * sums * (not rounds),
        on_cores,
    ]
    groups = ceil_div(layout.groups * shape.siblings, hardware.compute_units)
    together = 1
    if not shape.persistent:
        by_registers = REGISTER_FILE // (layout.registers * warps * simd)
        together = max(min(by_registers, 4 * hardware.local_bytes // layout.local_bytes, 24), 1)
    waves = max(groups / together, 1)
    waves, work = (each * hardware.spill_factor(layout.registers) for each in (waves, groups))
    # Past this, all groups together ask for weights faster than the cache can give them.
    excess = max(weight_lines * share_of_device - _UNHINDERED_LINES, 0)
    return [*(waves * n for n in one_thread), *(work * n for n in whole_group), excess]


# Nanoseconds for each term, as benchmarks/fit_tiling.py finds them on an H100.
# They only rank tilings, so other GPUs use them too, on terms counted for their own record.
# fmt: off
LAUNCHED_NANOSECONDS = (
    8.42, 0, 0, 0, 1.95, 44.5, 0, 0, 34.7, 17.4, 9.86, 30.2, 0, 19.4,
    1.17, 0.425, 1.92, 0.431, 1.28, 0.837, 3.88, 0, 0, 1.88, 0.111, 0, 0, 0, 0.525, 0, 0,
    0, 0, 0, 0, 0, 0, 0, 0, 0,
)
PERSISTENT_NANOSECONDS = (
    5.11, 0, 2.31, 2.28, 11.7, 16.4, 110, 0, 106, 38.3, 8.42, 93.9, 21.2, 9.9,
    1.1, 1.08, 0.166, 0.123, 0.613, 1.91, 0, 0, 2.15, 1.06, 0, 1.03, 0, 0, 0.969, 1.29, 0,
    1.31, 19, 0.35, 0, 0.83, 240, 68.4, 90, 3.97,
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
