"""How a matrix product is divided among threads: which tilings are legal, and which is the default.

Sizes count quads: vectors of four channels, or of four steps along the sum.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from nndriver_opencl.codegen.syntax import ceil_div
from nndriver_opencl.hardware import Hardware

_LOCAL_BYTES = 32 * 1024  # What every device has. More would leave a GPU fewer groups in flight.


@dataclass(frozen=True)
class Product:
    """[pixels, depth] times [depth, channels], once for each batch."""

    pixels: int
    depth_quads: int
    channel_quads: int
    bytewise: bool
    """The operands are 8-bit, and a quad is one word."""
    loads_per_quad: int
    """To gather or compute one quad of the left matrix."""
    batches: int = 1
    """Each has its own right matrix."""
    sum_quad_bytes: int = 16

    @property
    def quad_bytes(self) -> int:
        return 4 if self.bytewise else 16


@dataclass(frozen=True)
class Tiling:
    pixels_per_thread: int
    pixel_threads: int
    channel_threads: int
    """Each holds one quad of channels."""
    slices: int
    """Threads that share one sum."""

    @property
    def threads(self) -> int:
        return self.pixel_threads * self.channel_threads * self.slices

    @property
    def pixels(self) -> int:
        return self.pixels_per_thread * self.pixel_threads

    @property
    def partial_sums(self) -> int:
        return self.threads * self.pixels_per_thread if self.slices > 1 else 0

    def channel_blocks(self, shape: Product) -> int:
        return ceil_div(shape.channel_quads, self.channel_threads)

    def groups(self, shape: Product) -> int:
        return shape.batches * ceil_div(shape.pixels, self.pixels) * self.channel_blocks(shape)

    def chunk_quads(self, shape: Product, hardware: Hardware) -> int:
        """How much of the depth is in local memory at once: a multiple of `slices`, or 0."""
        room = min(hardware.local_bytes, _LOCAL_BYTES) - shape.sum_quad_bytes * self.partial_sums
        most = (room // (self.pixels * shape.quad_bytes) - 1) // self.slices
        if most <= 0:
            return 0
        steps = ceil_div(shape.depth_quads, self.slices)
        return ceil_div(steps, ceil_div(steps, most)) * self.slices


def legal_tilings(shape: Product, hardware: Hardware) -> Iterator[Tiling]:
    """Those that fit the device, less those that would leave most threads with nothing to do."""
    powers = (1, 2, 4, 8, 16, 32, 64, 128)
    splits = {ceil_div(shape.channel_quads, blocks) for blocks in (1, 2, 3, 4)}
    widths = sorted(n for n in splits.union(powers) if n <= min(shape.channel_quads, 64))
    for each, across, channels, slices in product(powers[:4], powers, widths, powers):
        if across * channels * slices > min(hardware.max_group_size, 512):
            continue
        tiling = Tiling(each, across, channels, slices)
        if (
            tiling.pixels < 2 * shape.pixels
            and slices <= shape.depth_quads
            and tiling.chunk_quads(shape, hardware)
        ):
            yield tiling


def workload_terms(shape: Product, tiling: Tiling, hardware: Hardware) -> list[float]:
    """The quantities that a GPU's time grows with."""
    chunk = tiling.chunk_quads(shape, hardware)
    chunks = ceil_div(shape.depth_quads, chunk)
    each, threads = tiling.pixels_per_thread, tiling.threads
    gathers = chunks * ceil_div(tiling.pixels * chunk, threads)
    steps = chunks * chunk // tiling.slices
    finishes = ceil_div(each, tiling.slices)
    weight_loads = steps * shape.quad_bytes // 4
    per_thread = [
        gathers,
        gathers * shape.loads_per_quad,
        weight_loads,
        weight_loads * each,
        finishes * (tiling.slices if tiling.slices > 1 else 0),
        finishes * (3 if shape.bytewise else 1),
        1,
    ]
    warps = ceil_div(threads, 32)
    groups = ceil_div(tiling.groups(shape), hardware.compute_units)
    local = shape.sum_quad_bytes * tiling.partial_sums + tiling.pixels * chunk * shape.quad_bytes
    resident = max(min(32 // warps, 24, 4 * hardware.local_bytes // local), 1)
    waves = ceil_div(groups, resident)
    return [
        *(waves * count for count in per_thread),  # Waiting for one thread's chain of work.
        *(groups * warps * count for count in per_thread),  # Issuing every warp's.
        groups,
        groups * shape.depth_quads * tiling.channel_threads * shape.quad_bytes / 256,
        groups * shape.depth_quads * tiling.pixels * shape.quad_bytes / 256,
        groups * tiling.pixels / tiling.channel_threads,
    ]


# Nanoseconds for each term, as benchmarks/fit_tiling.py finds them on an H100.
NANOSECONDS = (
    *(0.0, 27.5, 30.5, 0.0, 4.84, 29.8, 31.9),
    *(6.22, 1.16, 0.448, 0.648, 0.235, 0.0, 0.0),
    *(19.1, 0.688, 0.817, 0.172),
)


def _gpu_time(shape: Product, tiling: Tiling, hardware: Hardware) -> float:
    terms = workload_terms(shape, tiling, hardware)
    return sum(term * time for term, time in zip(terms, NANOSECONDS, strict=True))


def _cpu_time(shape: Product, tiling: Tiling, hardware: Hardware) -> float:
    """A core runs a group's threads in turn, so only the total work counts."""
    steps = ceil_div(shape.depth_quads, tiling.slices)
    multiplying = tiling.threads * (steps * (2 + tiling.pixels_per_thread) + 4)
    gathering = tiling.pixels * shape.depth_quads * shape.loads_per_quad
    groups = ceil_div(tiling.groups(shape), hardware.compute_units)
    return groups * (multiplying + gathering + 4 * tiling.partial_sums + 100)


@lru_cache(4096)
def default_tiling(shape: Product, hardware: Hardware) -> Tiling:
    estimate = _gpu_time if hardware.is_gpu else _cpu_time
    return min(legal_tilings(shape, hardware), key=lambda each: estimate(shape, each, hardware))
