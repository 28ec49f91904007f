"""QUANTIZED_SEQUENCE_LSTM, step by step, with each of LiteRT's roundings."""

import numpy as np

from nndriver.graph.gate_tables import ONE, logistic_table, tanh_table
from nndriver.graph.integer_lstm import Gate, IntegerLstm
from nndriver.graph.ir import Node
from nndriver.graph.quantized import Multiplier
from nndriver.model.types import Array
from nndriver.operators.quantized_recurrent import SEQUENCE, by_name
from nndriver_reference.codecs import Body, divide_half_away, rescale, rescale_wide
from nndriver_reference.fixed_point import standardized


def _saturated(values: Array) -> Array:
    return np.clip(values, -ONE - 1, ONE)


def _looked_up(table: Array, values: Array) -> Array:
    return np.asarray(table[values + 2**15], np.int64)


class _Cell:
    """Holds the states, the hidden one as it is stored."""

    def __init__(self, node: Node, stored: tuple[Array, ...]) -> None:
        self._plan, self._is_wide = IntegerLstm.of(node), stored[0].dtype == np.int16
        self._tensors = by_name(node.op, [each.astype(np.int64) for each in stored])
        self.hidden = self._tensors["hidden"]
        self.cell = self._tensors["cell"]

    def step(self, rows: Array) -> Array:
        plan = self._plan
        *early, last = plan.gates
        opened = {gate.name: self._opened(gate, rows) for gate in early}
        admit = opened.get("input", ONE - opened["forget"])
        kept = divide_half_away(opened["forget"] * self.cell, 2**15)
        added = divide_half_away(admit * opened["cell"], 2 ** (30 + plan.cell_exponent))
        self.cell = _saturated(kept + added)
        if plan.cell_clip:
            self.cell = np.clip(self.cell, -plan.cell_clip, plan.cell_clip)

        squashed = _looked_up(tanh_table(15 + plan.cell_exponent), self.cell)
        steps = rescale(self._opened(last, rows) * squashed, plan.hidden)
        steps = np.clip(steps, *plan.hidden_range)
        if plan.projection:
            steps = self._product(steps, "projection", "projection_bias", plan.projection)
        self.hidden = np.clip(steps + plan.output_zero_point, *plan.output_range)
        return np.asarray(self.hidden)

    def _product(self, rows: Array, weights: str, bias: str, multiplier: Multiplier) -> Array:
        sums = rows @ self._tensors[weights].T
        if bias and self._tensors[bias].size:
            sums += self._tensors[bias]
        if self._is_wide:
            return rescale_wide(sums, [multiplier])
        return rescale(sums.astype(np.int32).astype(np.int64), multiplier)

    def _opened(self, gate: Gate, rows: Array) -> Array:
        """The gate's value in Q0.15."""
        name, tensors, state = gate.name, self._tensors, self.hidden - self._plan.state_zero_point
        bias = "" if gate.norm else f"bias_{name}"
        total = _saturated(self._product(rows, f"weights_{name}", bias, gate.input))
        total = _saturated(total + self._product(state, f"recurrent_{name}", "", gate.recurrent))
        if gate.peephole:
            seen = rescale(self.cell * tensors[f"peephole_{name}"], gate.peephole)
            total = _saturated(total + seen)
        if gate.norm:
            weighted = standardized(total, gate.least_variance) * tensors[f"norm_{name}"]
            shifted = (weighted + tensors[f"bias_{name}"]).astype(np.int32).astype(np.int64)
            total = _saturated(rescale(divide_half_away(shifted, 2**10), gate.norm))
        return _looked_up(tanh_table(3) if name == "cell" else logistic_table(), total)


def sequence(node: Node, *stored: Array) -> list[Array]:
    cell, steps = _Cell(node, stored), stored[0].astype(np.int64) - node.inputs[0].zero_point
    if steps.ndim == 2:
        outputs = cell.step(steps)
    else:
        axis = 0 if IntegerLstm.of(node).time_major else 1
        outputs = np.stack([cell.step(rows) for rows in np.moveaxis(steps, axis, 0)], axis)
    results = zip((outputs, cell.hidden, cell.cell), node.outputs, strict=True)
    return [array.astype(tensor.dtype) for array, tensor in results]


BODIES: dict[str, Body] = {SEQUENCE: sequence}
