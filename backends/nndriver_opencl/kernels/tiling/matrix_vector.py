"""How the product of a few rows and narrow weights is divided among groups and threads."""

from dataclasses import dataclass

from nndriver_opencl.kernels.syntax import ceil_div
from nndriver_opencl.kernels.tiling.layouts import PANEL_QUADS, REGISTER_FILE
from nndriver_opencl.targets.hardware import WARP, Hardware

_MOST_ROWS_OF_A_THREAD = 4
_MMA_ROWS, _MMA_SLICES = 8, 4
"""The lanes of a warp on tensor cores are so many rows, by so many slices of the sum."""
_LOCAL_BYTES = 36 * 1024
_SMALL_SHARE = 2**15
"""Multiplications that take a group less time than one wait for memory."""


@dataclass(frozen=True)
class MatrixVector:
    """[rows, depth] times narrow weights of [channels, depth]."""

    rows: int
    channels: int
    depth: int
    word_terms: int
    block_terms: int
    """That share a scale, or 0 if all of a channel's do."""
    has_zero_points: bool
    siblings: int
    """So many like products, itself among them, run side by side in a persistent kernel."""

    @property
    def unit_terms(self) -> int:
        """A unit is the terms of one word, or of two where one holds fewer than four."""
        return max(self.word_terms, 4)


@dataclass(frozen=True)
class Division:
    """How a group's threads divide its channels and the sum."""

    channel_threads: int
    row_blocks: int
    """Each has groups of its own, since a group would spend longer reading all the rows."""
    rows: int
    """Of a block."""
    unit_terms: int
    slices: int
    turns: int
    """Units for each thread."""
    ahead: int
    """Of those, how many it loads before their use."""
    tensor_cores: bool

    @property
    def rows_read(self) -> int:
        """By one thread."""
        return self.rows // _MMA_ROWS if self.tensor_cores else self.rows

    @property
    def partial_sums(self) -> int:
        """For each output. Tensor cores have already added a warp's slices."""
        return self.slices // _MMA_SLICES if self.tensor_cores else self.slices

    @property
    def outputs(self) -> int:
        return 4 * self.channel_threads * self.rows

    @property
    def columns(self) -> int:
        """Of the partial sums: the outputs, and then each row's sum of squares."""
        return self.outputs + 4 * ceil_div(self.rows, 4)


def divide(shape: MatrixVector, hardware: Hardware) -> Division:
    groups = hardware.resident_groups if hardware.persistent else 4 * hardware.compute_units
    if (
        hardware.has_tensor_cores
        and hardware.reducing_group_size >= WARP
        and shape.rows > _MOST_ROWS_OF_A_THREAD
        and not shape.has_zero_points
        and shape.block_terms % (_MMA_SLICES * shape.unit_terms) == 0
    ):
        return _among_warps(shape, hardware, ceil_div(groups, shape.siblings))
    return _among_threads(shape, hardware, groups)


def _among_threads(shape: MatrixVector, hardware: Hardware, groups: int) -> Division:
    size, quads = hardware.reducing_group_size, ceil_div(shape.channels, 4)
    row_blocks = ceil_div(shape.rows, _MOST_ROWS_OF_A_THREAD)
    rows = ceil_div(shape.rows, row_blocks)
    multiplications = shape.rows * shape.channels * shape.depth
    if hardware.persistent and 2 * multiplications <= groups * _SMALL_SHARE:
        # The other half meanwhile fetches the next step's weights.
        groups = ceil_div(groups, 2 * shape.siblings)
    across = max(ceil_div(quads, max(groups // row_blocks, 1)), min(quads, 2))
    if across > 2 * PANEL_QUADS:
        across = PANEL_QUADS * ceil_div(across, PANEL_QUADS)
    room = min(hardware.local_bytes, _LOCAL_BYTES) // (16 * rows)
    across = max(min(across, size, 128, room - 1), 1)
    most_slices = max(min(size // across, room // (across + 1)), 1)
    most_ahead = _most_ahead(shape, rows, 4, hardware)
    units = ceil_div(shape.depth, shape.unit_terms)
    if units > most_slices * most_ahead and shape.unit_terms > 4:
        most_ahead = min(most_ahead, 4)  # With more, each round's inputs would wait for registers.
    slices, turns, ahead = _slices(units, most_slices, most_ahead)
    return Division(across, row_blocks, rows, shape.unit_terms, slices, turns, ahead, False)


def _among_warps(shape: MatrixVector, hardware: Hardware, groups: int) -> Division:
    """A warp takes one panel of channels, so that no two of its lanes read the same input."""
    warps, panels = hardware.reducing_group_size // WARP, ceil_div(shape.channels, 4 * PANEL_QUADS)
    row_blocks, rows = ceil_div(shape.rows, _MMA_ROWS), _MMA_ROWS
    if panels * row_blocks > groups:
        row_blocks, rows = 1, rows * row_blocks
    across = min(ceil_div(panels * row_blocks, groups), warps)
    steps = ceil_div(shape.depth, _MMA_SLICES * shape.unit_terms)
    most_ahead = _most_ahead(shape, rows // _MMA_ROWS, 6, hardware)
    parts, turns, ahead = _slices(steps, warps // across, most_ahead)
    slices = parts * _MMA_SLICES
    return Division(
        across * PANEL_QUADS, row_blocks, rows, shape.unit_terms, slices, turns, ahead, True
    )


def _most_ahead(shape: MatrixVector, rows_read: int, usual: int, hardware: Hardware) -> int:
    """The units whose weights and inputs a thread has registers for."""
    if not hardware.is_gpu:
        return 1
    return max(min(32 // shape.unit_terms // rows_read, usual), 1) * (
        1 + has_all_registers(hardware)
    )


def has_all_registers(hardware: Hardware) -> bool:
    """Whether a thread has twice the usual 128."""
    return hardware.persistent and REGISTER_FILE // hardware.group_size >= 256


def _slices(units: int, most_slices: int, most_ahead: int) -> tuple[int, int, int]:
    """How many share the units, the turns of each, and how many of those are loaded ahead."""
    turns = ceil_div(units, most_slices)
    ahead = ceil_div(turns, ceil_div(turns, most_ahead))
    turns = ahead * ceil_div(turns, ahead)
    return ceil_div(units, turns), turns, ahead
