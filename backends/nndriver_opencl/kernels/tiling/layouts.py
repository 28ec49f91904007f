"""How a matrix product is divided among threads, and which divisions are legal.

Sizes count quads: vectors of four channels, or of four terms of the sum.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from itertools import product

from nndriver_opencl.kernels.syntax import ceil_div, power_of_two_at_most
from nndriver_opencl.targets.hardware import Hardware

_LOCAL_BYTES = 40 * 1024  # More would leave a GPU too few groups in flight.
REGISTER_FILE = 65536
_MOST_REGISTERS, _SPARE_REGISTERS = 224, 8
_MOST_DIRECT_TURNS = 12  # They are unrolled.
PANEL_QUADS = 8
"""Quads of channels whose weights' loads fill one cache line."""
_PIXELS = (1, 2, 4, 8)
_PIXELS_IN_A_STEP = (1, 2, 4, 6, 7, 8)
"""For a thread. A persistent kernel needs more choices, to have a tile for each of its groups."""


class Operands(StrEnum):
    """The type in which a product's weights are stored and multiplied."""

    FLOAT = "float"
    HALF = "half"
    BYTE = "byte"
    WIDE = "wide"
    """Integers of over 8 bits, summed in 64."""
    SPLIT = "split"
    """Small integers times floats, on tensor cores. Each float is two halves, and two terms."""


@dataclass(frozen=True)
class Product:
    """[pixels, depth] times [depth, channels], once for each batch."""

    pixels: int
    depth_quads: int
    channel_quads: int
    operands: Operands
    loads_per_quad: int
    """To gather or compute one quad of the left matrix."""
    stored_quads: int = 0
    """How many of its quads one plain load can fetch. 0 if they must be computed."""
    packed: bool = True
    """The right matrix is known at prepare time."""
    batches: int = 1
    """Each has its own right matrix."""
    persistent: bool = False
    longest_run: int = 0
    """Of pixels that a fused depthwise layer can compute together. 0 if there is none."""
    siblings: int = 1
    """So many like products, itself among them, run side by side in a persistent kernel."""

    @property
    def bytewise(self) -> bool:
        return self.operands is Operands.BYTE

    @property
    def weight_quad_bytes(self) -> int:
        return {Operands.BYTE: 4, Operands.HALF: 8, Operands.SPLIT: 8}.get(self.operands, 16)


@dataclass(frozen=True)
class Tiling:
    """How one work group's threads divide a product's pixels, channels and sum."""

    pixels_per_thread: int
    pixel_threads: int
    channel_threads: int
    slices: int
    """Threads that share one sum."""
    quads_per_thread: int = 1
    """Of channels."""
    tensor_cores: bool = False
    """A warp is then 8 channel threads by 4 pixel threads, and multiplies as one."""

    @property
    def slices_in_a_warp(self) -> int:
        """On tensor cores, a tile of 4 channel threads gives each half of a warp its own slice."""
        return 2 if self.tensor_cores and self.channel_threads == 4 else 1

    @property
    def threads(self) -> int:
        return self.pixel_threads * self.channel_threads * self.slices

    @property
    def pixels(self) -> int:
        return self.pixels_per_thread * self.pixel_threads

    @property
    def channel_quads(self) -> int:
        return self.quads_per_thread * self.channel_threads

    @property
    def sums_per_thread(self) -> int:
        return self.pixels_per_thread * self.quads_per_thread


def _step_quads(shape: Product, tensor_cores: bool) -> int:
    return 64 // shape.weight_quad_bytes if tensor_cores else 1


def _suits_direct_loads(shape: Product, tiling: Tiling) -> bool:
    """One warp has all the channels, and a lane's terms for a step are one plain load."""
    is_one_warp_wide = tiling.tensor_cores and tiling.channel_threads <= 8
    is_one_load = shape.stored_quads * shape.weight_quad_bytes == 16
    return (
        shape.persistent
        and is_one_warp_wide
        and is_one_load
        and shape.operands is not Operands.SPLIT
    )


class Layout:
    """What follows from a tiling of a product. A step is the depth that one multiplication takes.

    A group gathers a chunk of steps into local memory at a time, and each thread takes `turns` of
    them. A unit is what one thread gathers at once.
    """

    def __init__(self, shape: Product, tiling: Tiling, hardware: Hardware) -> None:
        self.shape, self.tiling = shape, tiling
        on_cores = tiling.tensor_cores
        self.group_size = hardware.group_size if shape.persistent else tiling.threads
        self.channel_blocks = ceil_div(shape.channel_quads, tiling.channel_quads)
        self.pixel_tiles = ceil_div(shape.pixels, tiling.pixels)
        self.groups = shape.batches * self.pixel_tiles * self.channel_blocks

        self.quad_bytes = shape.weight_quad_bytes if on_cores or shape.bytewise else 16
        self.step_quads = _step_quads(shape, on_cores)
        self.unit_quads = max(shape.stored_quads, 1) if on_cores else 1
        if shape.operands is Operands.SPLIT:
            self.unit_quads = 2
        self._step_bytes = self.step_quads * self.quad_bytes
        self._all_turns = ceil_div(shape.depth_quads, self.step_quads * tiling.slices)
        self.is_direct = self._all_turns <= _MOST_DIRECT_TURNS and _suits_direct_loads(
            shape, tiling
        )
        """No two warps share a term, so nothing is gathered, and terms wait in registers."""
        room = min(hardware.local_bytes, _LOCAL_BYTES)
        self._choose_chunks(room)
        self.chunk_steps = self.turns * tiling.slices
        self.chunk_units = self.chunk_steps * self.step_quads // self.unit_quads
        self._choose_gathers()
        # An odd number of steps, so that the rows of different threads fall in different banks.
        self.row_bytes = (self.chunk_steps | 1) * self._step_bytes
        self.row_units = self.row_bytes // (self.unit_quads * self.quad_bytes)
        self.gathers_ahead = bool(shape.stored_quads) and self.chunks > 1 and hardware.is_gpu

        self.weight_loads = 4 if on_cores else shape.weight_quad_bytes // 4
        """Of 16 bytes, for one step of one quad of channels."""
        step_registers = 4 * self.weight_loads * tiling.quads_per_thread
        sum_bytes = 32 if shape.operands is Operands.WIDE else 16
        others = 24 + tiling.sums_per_thread * sum_bytes // 4
        most_registers = min(REGISTER_FILE // self.group_size, _MOST_REGISTERS)
        if self.is_direct:
            step_registers += 2 * tiling.pixels_per_thread * tiling.slices_in_a_warp
            fitting = (most_registers - _SPARE_REGISTERS - others) // step_registers
            self.steps_ahead = min(max(fitting, 1), self.turns, 4)
            self.registers = others + self.steps_ahead * step_registers
        else:
            most_ahead = min(max(32 // step_registers, 1), 4) if hardware.is_gpu else 1
            self.steps_ahead = next(n for n in range(most_ahead, 0, -1) if self.turns % n == 0)
            staged = self.gathers * self.unit_quads * self.quad_bytes // 4 * self.gathers_ahead
            weights = step_registers * max(self.steps_ahead, min(self.turns * self.chunks, 2))
            self.registers = others + weights + 2 * staged

        round_bytes = tiling.threads * tiling.quads_per_thread * sum_bytes
        self.pixels_per_round = 0
        """Of each thread, when sums pass through local memory."""
        # Otherwise a kernel holds a copy of its epilogue for each sum, and is slow to build.
        if tiling.slices > 1 or (shape.persistent and tiling.sums_per_thread > 2):
            fitting = max(power_of_two_at_most(room // round_bytes), 2 if on_cores else 1)
            self.pixels_per_round = min(fitting, tiling.pixels_per_thread)
        rows_bytes = 1 if self.is_direct else tiling.pixels * self.row_bytes
        self.local_bytes = max(rows_bytes, self.pixels_per_round * round_bytes)
        self.fits = self.local_bytes <= room and self.registers <= most_registers
        if tiling.slices_in_a_warp > 1:
            self.fits &= self.is_direct and tiling.slices % 2 == 0

    def _choose_chunks(self, room: int) -> None:
        shape, tiling = self.shape, self.tiling
        steps = room // (tiling.pixels * self._step_bytes) - 1
        if shape.stored_quads:  # The next chunk waits in registers: a few loads for each thread.
            loads = 4 if self.unit_quads * self.quad_bytes > 4 else 8
            quads = loads * self.group_size * self.unit_quads // tiling.pixels
            steps = min(steps, quads // self.step_quads)
        most_turns = self._all_turns if self.is_direct else max(steps // tiling.slices, 1)
        self.chunks = ceil_div(self._all_turns, most_turns)
        self.turns = ceil_div(self._all_turns, self.chunks)

    def _choose_gathers(self) -> None:
        pixels, units, threads = self.tiling.pixels, self.chunk_units, self.group_size
        self.run = math.gcd(pixels, self.shape.longest_run or 1)
        while self.run > 1 and pixels // self.run * units < threads * 3 // 4:
            self.run //= 2
        self.gathers = ceil_div(pixels // self.run * units, threads)
        self.rows_per_gather = 0
        """Unless 0, each thread keeps to one unit, and works out what depends on that only once."""
        if units <= threads:
            gathers = ceil_div(pixels // self.run, threads // units)
            if gathers <= self.gathers * (1 if self.shape.stored_quads else 1.35):
                self.gathers, self.rows_per_gather = gathers, threads // units * self.run


def _thread_shapes(shape: Product, hardware: Hardware) -> Iterator[tuple[int, int, int, bool]]:
    """Pixels and quads for each thread, channel threads, and whether on tensor cores."""
    for quads in (1, 2) if hardware.is_gpu and shape.packed and shape.channel_quads > 1 else (1,):
        across = ceil_div(shape.channel_quads, quads)
        even = {ceil_div(across, blocks) for blocks in (1, 2, 3, 4)}
        widths = sorted(n for n in even | {1, 2, 4, 8, 16, 32, 64} if n <= min(across, 64))
        for pixels, width in product(_PIXELS_IN_A_STEP if shape.persistent else _PIXELS, widths):
            if (pixels >= 2 * quads or quads == 1) and shape.operands is not Operands.SPLIT:
                yield pixels, quads, width, False
        if hardware.has_tensor_cores and shape.packed and shape.weight_quad_bytes < 16:
            for pixels, width in product((2, 4, 8, 16), (8, 16, 24, 32, 40, 48, 64)):
                if (width - 8) * quads < shape.channel_quads and 8 * (quads - 1) < across * quads:
                    yield pixels, quads, width, True
            if shape.operands is Operands.HALF and quads == 1:  # For few pixels and many weights.
                yield from ((pixels, 1, 4, True) for pixels in (2, 4))


def _tilings(shape: Product, hardware: Hardware) -> Iterator[Tiling]:
    sizes = {hardware.group_size}
    if not shape.persistent:
        sizes = {min(size, hardware.max_group_size) for size in (64, 128, 256)}
    for pixels, quads, width, on_cores in _thread_shapes(shape, hardware):
        steps = ceil_div(shape.depth_quads, _step_quads(shape, on_cores))
        granule = 4 if on_cores else 1
        blocks = shape.siblings * shape.batches * ceil_div(shape.channel_quads, quads * width)
        granules = ceil_div(shape.pixels, pixels * granule)
        all_slices = {ceil_div(steps, ceil_div(steps, 1 << power)) for power in range(8)}
        if on_cores and width == 4:
            all_slices = {each + each % 2 for each in all_slices}
        for size, slices in product(sorted(sizes), sorted(all_slices)):
            most = min(size // (width * slices * granule), granules)
            if most == 0 or pixels >= 2 * max(shape.pixels, 1 + on_cores):
                continue
            tiles = ceil_div(granules, most)
            if shape.persistent:  # As many as fill the last wave of groups.
                waves = ceil_div(tiles * blocks, hardware.resident_groups)
                tiles = waves * hardware.resident_groups // blocks
            across = ceil_div(granules, tiles) * granule
            yield Tiling(pixels, across, width, slices, quads, on_cores)


@lru_cache(64)
def legal_layouts(shape: Product, hardware: Hardware) -> tuple[Layout, ...]:
    """Those that fit the device, less those that would leave most threads with nothing to do."""
    layouts = (Layout(shape, each, hardware) for each in dict.fromkeys(_tilings(shape, hardware)))
    return tuple(layout for layout in layouts if layout.fits)
