"""The product of a few rows and narrow weights, whose time goes in waiting for those weights."""

import math
from dataclasses import dataclass

from nndriver.graph.ir import OMITTED, Node
from nndriver.operators.attributes import Norm
from nndriver_opencl.kernels.arithmetic import finisher
from nndriver_opencl.kernels.operators import narrow
from nndriver_opencl.kernels.operators.narrow import NarrowMatrix
from nndriver_opencl.kernels.packing import PANEL_QUADS
from nndriver_opencl.kernels.syntax import ceil_div, float_literal
from nndriver_opencl.kernels.writer import Kernel, KernelWriter
from nndriver_opencl.targets.hardware import Hardware

_MOST_ROWS, _MOST_ROWS_OF_A_BLOCK = 16, 4
_LOCAL_BYTES = 36 * 1024
_SMALL_SHARE = 2**15
"""Multiplications that take a group less time than one wait for memory."""


def is_matrix_vector(node: Node) -> bool:
    return node.op == narrow.PRODUCT and node.output.size <= _MOST_ROWS * node.inputs[1].shape[0]


def can_fold(norm: Node, product: Node) -> bool:
    """An RMS norm only scales each row, so the product can sum the squares as it goes."""
    return (
        norm.op == "RMS_NORM"
        and is_matrix_vector(product)
        and norm.inputs[1].data is not None
        and product.inputs[0] is norm.output
        and norm.output not in product.inputs[1:]
        and norm.output.shape[-1] * product.output.size
        == norm.output.size * product.inputs[1].shape[0]
    )


@dataclass(frozen=True)
class Division:
    """How a group's threads divide its channels and the sum. A unit is the terms of one word, or
    of two where one holds fewer than four.
    """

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

    @property
    def outputs(self) -> int:
        return 4 * self.channel_threads * self.rows

    @property
    def columns(self) -> int:
        """Of the slices' partial sums: the outputs, and then each row's sum of squares."""
        return self.outputs + 4 * ceil_div(self.rows, 4)


def _divide(matrix: NarrowMatrix, rows: int, hardware: Hardware) -> Division:
    size, quads = hardware.reducing_group_size, ceil_div(matrix.rows, 4)
    row_blocks = ceil_div(rows, _MOST_ROWS_OF_A_BLOCK)
    block_rows = ceil_div(rows, row_blocks)
    groups = hardware.resident_groups if hardware.persistent else 4 * hardware.compute_units
    if hardware.persistent and 2 * rows * matrix.rows * matrix.depth <= groups * _SMALL_SHARE:
        # The other half meanwhile fetches the next step's weights, or runs a parallel step.
        groups = ceil_div(groups, 2)
    across = max(ceil_div(quads, max(groups // row_blocks, 1)), min(quads, 2))
    if across > PANEL_QUADS:
        across = PANEL_QUADS * ceil_div(across, PANEL_QUADS)
    room = min(hardware.local_bytes, _LOCAL_BYTES) // (16 * block_rows)
    across = max(min(across, size, 128, room - 1), 1)
    unit_terms = max(matrix.word_terms, 4)
    units = ceil_div(matrix.depth, unit_terms)
    turns = ceil_div(units, max(min(size // across, room // (across + 1)), 1))
    most_ahead = min(max(32 // unit_terms // block_rows, 1), 4) if hardware.is_gpu else 1
    ahead = ceil_div(turns, ceil_div(turns, most_ahead))
    turns = ahead * ceil_div(turns, ahead)
    return Division(
        across, row_blocks, block_rows, unit_terms, ceil_div(units, turns), turns, ahead
    )


def matrix_vector_kernel(writer: KernelWriter, node: Node) -> Kernel:
    matrix, size = NarrowMatrix(writer, node), writer.hardware.reducing_group_size
    rows = node.output.size // matrix.rows
    division = _divide(matrix, rows, writer.hardware)
    norm = next((each for each in writer.group.nodes if each.op == "RMS_NORM"), None)
    # Many slices meet in two rounds, since one thread would take too long to add them.
    parts = min(size // division.columns, math.isqrt(division.slices))
    return writer.finish(
        "matrix_vector",
        division.row_blocks * ceil_div(matrix.rows, 4 * division.channel_threads),
        size,
        {"partial_sums": ("float4", division.slices * division.columns // 4)},
        matrix=matrix,
        division=division,
        rows=rows,
        parts=parts if parts > 3 else division.slices,
        source=(norm or node).inputs[0],
        gain=norm.inputs[1] if norm and norm.inputs[1] is not OMITTED else None,
        epsilon=norm and float_literal(norm.attributes_as(Norm).epsilon),
        finish=finisher(writer, node, 1, node.inputs[4]),
    )
