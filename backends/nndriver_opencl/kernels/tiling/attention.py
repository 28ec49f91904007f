"""How attention is divided among groups and threads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from nndriver_opencl.kernels.syntax import ceil_div, power_of_two_at_most
from nndriver_opencl.kernels.tiling.layouts import REGISTER_FILE
from nndriver_opencl.targets.hardware import SHORT_ARITHMETIC, WARP, Hardware

_FEW_QUERIES = 4
_MOST_SHARED_HEADS, _SHARED_HEADS_BYTES = 4, 36 * 1024
_LOCAL_BYTES, _MOST_REGISTERS = 45 * 1024, 192
_MOST_PARTS, _FEWEST_KEYS, _MERGE_CYCLES = 16, 64, 4000
_MOST_PARTIAL_ROWS = 600
"""For each compute unit. More would add to the memory, and fill no unit that is idle."""


@dataclass(frozen=True)
class AttentionShape:
    """`heads` counts those of all batches, and the keys of each are split into `parts`."""

    heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    parts: int
    heads_per_key: int = 1
    """Neighbouring heads that have the same keys and values."""

    @property
    def has_few_queries(self) -> bool:
        return self.queries <= _FEW_QUERIES

    @property
    def part_keys(self) -> int:
        return ceil_div(self.keys, self.parts)

    @property
    def arithmetic(self) -> int:
        return 2 * self.heads * self.queries * self.keys * (self.depth + self.value_depth)

    @property
    def widest(self) -> int:
        return max(self.depth, self.value_depth)


@dataclass(frozen=True)
class KeyDivision:
    """A group takes one query of `heads` heads. Its teams of `lanes` threads divide the keys."""

    shape: AttentionShape
    group_size: int
    heads: int

    @property
    def lanes(self) -> int:
        return power_of_two_at_most(min(self.shape.widest // 2 - 1, WARP, self.group_size))

    @property
    def teams(self) -> int:
        return min(self.group_size // self.lanes, self.shape.part_keys)

    @property
    def chunks(self) -> int:
        most = 4 if self.lanes * 4 >= self.shape.widest else 2
        return ceil_div(self.shape.part_keys, self.teams * most)

    @property
    def keys_per_team(self) -> int:
        """In one chunk."""
        return ceil_div(self.shape.part_keys, self.teams * self.chunks)

    @property
    def groups(self) -> int:
        return self.shape.heads // self.heads * self.shape.queries * self.shape.parts

    @property
    def local_quads(self) -> int:
        """For the lanes' parts of each score, and later for the teams' weighted sums."""
        products = ceil_div(self.group_size * self.keys_per_team, 4)
        return self.heads * max(products, self.teams * (self.shape.value_depth // 4 + 1))


def divide_keys(shape: AttentionShape, hardware: Hardware) -> KeyDivision:
    """With more heads than compute units, those that have the same keys load them only once."""
    is_crowded = hardware.is_gpu and shape.heads * shape.queries > hardware.compute_units
    room = min(hardware.local_bytes - 4096, _SHARED_HEADS_BYTES)
    for heads in range(_MOST_SHARED_HEADS if is_crowded else 1, 1, -1):
        division = KeyDivision(shape, hardware.reducing_group_size, heads)
        if shape.heads_per_key % heads == 0 and 16 * division.local_quads <= room:
            return division
    return KeyDivision(shape, hardware.reducing_group_size, 1)


@dataclass(frozen=True)
class QueryTile:
    """A group takes `row_threads * rows_per_thread` queries, and their keys a chunk at a time.

    The `lanes` threads of a row divide the chunk's keys, and then the columns of its values.
    """

    shape: AttentionShape
    group_size: int
    lanes: int
    row_threads: int
    rows_per_thread: int
    keys_per_thread: int

    template = "query_tile"

    @property
    def threads(self) -> int:
        return self.lanes * self.row_threads

    @property
    def rows(self) -> int:
        return self.row_threads * self.rows_per_thread

    @property
    def keys(self) -> int:
        return self.lanes * self.keys_per_thread

    @property
    def chunks(self) -> int:
        return ceil_div(self.shape.part_keys, self.keys)

    @property
    def groups(self) -> int:
        return self.shape.heads * self.shape.parts * ceil_div(self.shape.queries, self.rows)

    @property
    def value_width(self) -> int:
        return min(power_of_two_at_most(self.shape.value_depth // self.lanes), 4)

    @property
    def value_turns(self) -> int:
        return ceil_div(self.shape.value_depth, self.value_width * self.lanes)

    @property
    def areas(self) -> tuple[int, ...]:
        """In local memory, in units of 16 bytes: the keys and then their powers, the values, what
        the lanes of a row exchange, and the queries. Odd strides keep rows in different banks.
        """
        stride = self.shape.depth // 4 | 1
        keys = max(self.keys * stride, self.rows * (self.keys // 4 | 1))
        values = self.keys * self.shape.value_depth // 4
        return keys, values, self.rows * self.lanes // 4, self.rows * stride

    @property
    def local_bytes(self) -> int:
        return 16 * sum(self.areas)

    @property
    def registers(self) -> int:
        columns = self.value_width * self.value_turns
        sums = self.rows_per_thread * (self.keys_per_thread + columns + 2)
        return 40 + sums + 4 * max(self.keys_per_thread, columns)

    @property
    def cycles_per_warp(self) -> float:
        """Of a compute unit, for a chunk: its arithmetic, or its reads of local memory."""
        rows, keys, quads = self.rows_per_thread, self.keys_per_thread, self.shape.depth // 4
        columns = self.value_width * self.value_turns
        arithmetic = rows * (keys * (4 * quads + 16) + self.keys * columns + self.lanes + 16) / 4
        reads = quads * (2 * rows + keys * max(self.lanes / 8, 2)) + rows * self.lanes / 2
        reads += self.keys * (rows / 2 + columns * max(self.lanes / WARP, 0.5))
        return max(arithmetic, reads) + min(arithmetic, reads) / 4


@dataclass(frozen=True)
class TensorCoreTile(QueryTile):
    """A warp takes 32 queries: four for each team of four lanes, which divide every 32 keys."""

    template = "tensor_core_tile"

    @property
    def areas(self) -> tuple[int, ...]:
        """Keys by rows and values by columns, as halves, and two rounds of exchanges."""
        keys = self.keys * 4 * (ceil_div(self.shape.depth, 32) | 1)
        values = 8 * ceil_div(self.shape.value_depth, 8) * 4 * (self.keys // 32 | 1)
        return keys, values, 2 * self.threads

    @property
    def registers(self) -> int:
        return 76 + 16 * ceil_div(self.shape.depth, 32) + self.shape.value_depth

    @property
    def cycles_per_warp(self) -> float:
        return self.keys * (3 + (self.shape.depth + self.shape.value_depth) / WARP)


def _tiles(shape: AttentionShape, hardware: Hardware, half: bool) -> Iterator[QueryTile]:
    size = hardware.group_size
    for lanes, rows, keys in product((8, 16, 32), range(1, 9), range(1, 5)):
        for threads in (size >> n for n in range(4 if hardware.persistent else 1)):
            if threads >= lanes:
                yield QueryTile(shape, size, lanes, threads // lanes, rows, keys)
    if half and hardware.has_tensor_cores:
        for warps, keys in product((1, 2, 4, 8), (8, 16, 24, 32)):
            if warps * WARP <= hardware.reducing_group_size:
                own_size = size if hardware.persistent else warps * WARP
                yield TensorCoreTile(shape, own_size, 4, 8 * warps, 4, keys)


def _estimated_cycles(tile: QueryTile, hardware: Hardware) -> float:
    groups = ceil_div(tile.groups, hardware.compute_units)
    warps = ceil_div(tile.threads, hardware.simd_width)
    together = 1
    if not hardware.persistent:
        taken = min(tile.registers * 3 // 2, 256)  # A compiler uses more where it has no limit.
        by_registers = max(REGISTER_FILE // (taken * tile.group_size), 1)
        together = min(groups, by_registers, 4 * hardware.local_bytes // tile.local_bytes)
        groups = together * ceil_div(groups, together)
    loaded = tile.keys * (tile.shape.depth + tile.shape.value_depth)
    # With fewer than eight warps at work, a unit waits for their results.
    working = (
        tile.cycles_per_warp * max(warps, 8 / together) * hardware.spill_factor(tile.registers)
    )
    waiting = (800 + 16 * loaded / tile.group_size) / together
    return groups * (tile.chunks * (working + waiting + loaded / 16) + 1000 / together)


@lru_cache(256)
def best_tile(shape: AttentionShape, hardware: Hardware, half: bool) -> QueryTile | None:
    """None if the device has room for none."""
    spare = 4096 if hardware.persistent else 1024  # For the frame, and for the driver.
    fitting = (
        tile
        for tile in _tiles(shape, hardware, half)
        if tile.local_bytes <= min(hardware.local_bytes - spare, _LOCAL_BYTES)
        and tile.registers <= min(REGISTER_FILE // tile.group_size, _MOST_REGISTERS)
    )
    return min(fitting, key=lambda tile: _estimated_cycles(tile, hardware), default=None)


def key_parts(shape: AttentionShape, hardware: Hardware, half: bool) -> int:
    """The quickest number of them, with their merging. No part is empty."""
    rows, units = shape.heads * shape.queries, hardware.compute_units
    most = max(min(shape.keys // _FEWEST_KEYS, _MOST_PARTS), 1)
    if shape.has_few_queries:
        return max(min(units // divide_keys(shape, hardware).groups, most), 1)
    if hardware.resident_groups and shape.arithmetic < SHORT_ARITHMETIC * units:
        hardware = hardware.within_persistent_kernel()

    def cycles(parts: int) -> float:
        tile = best_tile(replace(shape, parts=parts), hardware, half)
        merging = _MERGE_CYCLES + parts * rows * shape.value_depth / units / 2
        return (_estimated_cycles(tile, hardware) if tile else 0) + merging * (parts > 1)

    fitting = (n for n in range(1, most + 1) if n == 1 or n * rows <= _MOST_PARTIAL_ROWS * units)
    return min(fitting, key=cycles)
