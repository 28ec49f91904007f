"""QUANTIZED_SEQUENCE_LSTM as one product for all its inputs, and one node for its recurrence.

LSTM_STEPS (sums, hidden, cell, recurrent, peepholes, norms, biases, projection, projection bias)
has an `IntegerLstm` as its attributes. Tensors with a part for each gate have them side by side,
and matrices are [depth / 4, rows, 4]. For each batch row, its int16 result holds every step's
output, the last cell state, and then room for the values of one step.
"""

import numpy as np

from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.registry import falls_back
from nndriver.graph.integer_lstm import IntegerLstm
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.operators.quantized_recurrent import SEQUENCE, by_name

STEPS = "LSTM_STEPS"


def step_values(gates: int, units: int, width: int) -> int:
    """How many a step works on: the hidden state and what is projected, in quads, and the rest."""
    return sum(-(-count // 4) * 4 for count in (width, units)) + (gates + 1) * units


def _in_quads(build: NodeBuilder, matrix: Tensor) -> Tensor:
    """So that threads which take neighbouring rows read neighbouring words."""
    if matrix is OMITTED:
        return matrix
    padded = build.pad(matrix, [(0, 0), (0, -matrix.shape[1] % 4)])
    return build.transpose(build.reshape(padded, (matrix.shape[0], -1, 4)), (1, 0, 2))


def _input_sums(build: NodeBuilder, source: Tensor, stored: Tensor, biases: Tensor) -> Tensor:
    """Products have int32 sums, so each byte of an int16 has its own, and they meet in int64."""
    assert stored.data is not None
    apply, weights = build.apply, constant(stored.data, np.int32)
    rows = build.cast(build.reshape(source, (-1, source.shape[-1])), np.int32)
    if source.dtype == np.int8:
        return build.dense(apply("SUB", rows, source.zero_point), weights, biases)
    high = apply("DIV", rows, 256)
    parts = high, apply("SUB", rows, apply("MUL", high, 256))
    upper, lower = (build.cast(build.dense(each, weights), np.int64) for each in parts)
    return apply("ADD", apply("ADD", apply("MUL", upper, 256), lower), biases)


@falls_back(
    SEQUENCE,
    into=["CAST", "SUB", "DIV", "MUL", "ADD", "FULLY_CONNECTED", STEPS, "SLICE", "TRANSPOSE"],
)
def _sequence(build: NodeBuilder, node: Node) -> list[Tensor]:
    tensors, plan = by_name(node.op, node.inputs), IntegerLstm.of(node)
    source, hidden, cell = (tensors[name] for name in ("input", "hidden", "cell"))
    (batch, width), units = hidden.shape, cell.shape[1]

    def stacked(stem: str) -> Tensor:
        parts = (tensors.get(f"{stem}_{gate.name}", OMITTED) for gate in plan.gates)
        present = [each for each in parts if each is not OMITTED]
        return build.concatenate(present, 0) if present else OMITTED

    norms, biases = stacked("norm"), stacked("bias")
    inputs = [
        _input_sums(build, source, stacked("weights"), biases if norms is OMITTED else OMITTED),
        hidden,
        cell,
        _in_quads(build, stacked("recurrent")),
        stacked("peephole"),
        norms,
        OMITTED if norms is OMITTED else biases,
        _in_quads(build, tensors["projection"]),
        tensors["projection_bias"],
    ]
    end = node.outputs[0].size // batch
    shape = batch, end + units + step_values(len(plan.gates), units, width)
    table = build.add(STEPS, inputs, constant(0, np.int16), shape, plan)

    sequence = build.take(table, 1, range(end))
    if plan.time_major:
        sequence = build.transpose(build.reshape(sequence, (batch, -1, width)), (1, 0, 2))
    last = build.take(table, 1, range(end - width, end))
    states = [build.cast(each, hidden.dtype) for each in (sequence, last)]
    return [*states, build.take(table, 1, range(end, end + units))]
