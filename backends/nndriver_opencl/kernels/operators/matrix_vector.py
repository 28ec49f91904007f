"""The product of a few rows and narrow weights, whose time goes in waiting for those weights."""

import math

from nndriver.graph.ir import OMITTED, Node
from nndriver.operators.attributes import Norm
from nndriver_opencl.kernels.arithmetic import finisher
from nndriver_opencl.kernels.operators import narrow
from nndriver_opencl.kernels.operators.narrow import NarrowMatrix
from nndriver_opencl.kernels.syntax import ceil_div, float_literal
from nndriver_opencl.kernels.tiling.matrix_vector import MatrixVector, divide, has_all_registers
from nndriver_opencl.kernels.writer import Kernel, KernelWriter

_MOST_ROWS = 16
_MOST_WIDENED_TERMS = 32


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


def matrix_vector_kernel(writer: KernelWriter, node: Node) -> Kernel:
    matrix, size = NarrowMatrix(writer, node), writer.hardware.reducing_group_size
    rows = node.output.size // matrix.rows
    shape = MatrixVector(
        rows,
        matrix.rows,
        matrix.depth,
        matrix.word_terms,
        block_terms=matrix.depth // matrix.blocks if matrix.blocks > 1 else 0,
        has_zero_points=matrix.zeros is not None,
        siblings=writer.target.siblings,
    )
    division = divide(shape, writer.hardware)
    norm = next((each for each in writer.group.nodes if each.op == "RMS_NORM"), None)
    # Many slices meet in two rounds, since one thread would take too long to add them.
    parts = min(size // division.columns, math.isqrt(division.partial_sums))
    return writer.finish(
        "matrix_vector",
        division.row_blocks * ceil_div(matrix.rows, 4 * division.channel_threads),
        size,
        {"partial_sums": ("float4", division.partial_sums * division.columns // 4)},
        matrix=matrix,
        division=division,
        rows=rows,
        widens_early=writer.hardware.has_ptx
        and has_all_registers(writer.hardware)
        and division.turns == division.ahead
        and division.turns * division.unit_terms <= _MOST_WIDENED_TERMS,
        parts=parts if parts > 3 else division.partial_sums,
        source=(norm or node).inputs[0],
        gain=norm.inputs[1] if norm and norm.inputs[1] is not OMITTED else None,
        epsilon=norm and float_literal(norm.attributes_as(Norm).epsilon),
        finish=finisher(writer, node, 1, node.inputs[4]),
    )
