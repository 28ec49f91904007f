"""The integer LSTM cells, on plain int32 tensors. Every rounding is Android's and LiteRT's.

Two elementwise nodes exist for them:
- RESCALE(x, mantissa, exponent) multiplies by a `Multiplier`.
- STANDARDIZE(x, sum, sum of squares) is a row's (x - mean) / deviation, with 10 bits of fraction.
"""

import math
from collections.abc import Sequence

import numpy as np

from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.registry import decomposes
from nndriver.graph.gate_tables import ONE, logistic_table, tanh_table
from nndriver.graph.integer_lstm import GATE_SCALE, clip_in_steps, scale_ratio
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.graph.quantized import Multiplier
from nndriver.operators.attributes import QuantizedRecurrence
from nndriver.operators.quantized_recurrent import by_name
from nndriver.operators.recurrent import GATES

_OPS = (
    *("RESCALE", "CAST", "FULLY_CONNECTED", "CONCATENATION", "SLICE", "GATHER"),
    *("ADD", "SUB", "MUL", "CLAMP"),
)
_GATE_INTEGER_BITS = 3
_HIGH_HALF = Multiplier(2**16, 0)
"""Brings a product with a Q0.15 factor back to the other factor's format, with ties going up."""


def _shift(bits: int) -> Multiplier:
    """A right shift with ties away from zero, as a RESCALE. It is exact below 2**30."""
    return Multiplier(2**31 - 1, -bits)


class _Integers:
    """Arithmetic on the stored values of one node's operands."""

    def __init__(self, build: NodeBuilder, node: Node) -> None:
        self.build = build
        self.tensors = by_name(node.op, node.inputs)
        self._tables: dict[int | None, Tensor] = {}

    def has(self, name: str) -> bool:
        return self.tensors[name] is not OMITTED

    def stacked(self, stem: str, gates: Sequence[str] = GATES) -> Tensor:
        return self.build.concatenate([self.steps(f"{stem}_{gate}") for gate in gates], 0)

    def steps(self, name: str) -> Tensor:
        """The stored values as int32, with the zero point subtracted."""
        stored = self.tensors[name]
        if stored.data is not None:
            return constant(stored.data.astype(np.int32) - stored.zero_point, np.int32)
        wide = self.build.cast(stored, np.int32)
        return self.build.apply("SUB", wide, stored.zero_point) if stored.zero_point else wide

    def stored(self, steps: Tensor, like: Tensor, zero_point: int) -> Tensor:
        limits = np.iinfo(like.dtype)
        inside = self.build.clamp(steps, limits.min - zero_point, limits.max - zero_point)
        return self.build.cast(self.build.apply("ADD", inside, zero_point), like.dtype)

    def rescale(self, data: Tensor, *multipliers: Multiplier) -> Tensor:
        """Multiplies by fixed-point factors. Several factors divide the last axis among them."""
        pairs = np.array([(each.mantissa, each.exponent) for each in multipliers])
        if len(multipliers) > 1:
            pairs = pairs.repeat(data.shape[-1] // len(multipliers), 0)
        return self.build.apply("RESCALE", data, *(constant(each, np.int32) for each in pairs.T))

    def product(self, first: Tensor, second: Tensor, multiplier: Multiplier) -> Tensor:
        return self.rescale(self.build.apply("MUL", first, second), multiplier)

    def saturated(self, data: Tensor) -> Tensor:
        return self.build.clamp(data, -ONE - 1, ONE)

    def sum(self, first: Tensor, second: Tensor) -> Tensor:
        """A sum that saturates to int16. The wider clamp only keeps the addition from wrapping."""
        bounded = self.build.clamp(second, -(2**16), 2**16)
        return self.saturated(self.build.apply("ADD", first, bounded))

    def split(self, values: Tensor, gates: Sequence[str]) -> dict[str, Tensor]:
        units = values.shape[1] // len(gates)
        return {
            gate: self.build.take(values, 1, range(number * units, (number + 1) * units))
            for number, gate in enumerate(gates)
        }

    def logistic(self, data: Tensor) -> Tensor:
        return self._looked_up(data, None)

    def tanh(self, data: Tensor, integer_bits: int = _GATE_INTEGER_BITS) -> Tensor:
        return self._looked_up(data, integer_bits)

    def _looked_up(self, data: Tensor, tanh_bits: int | None) -> Tensor:
        if tanh_bits not in self._tables:
            table = logistic_table() if tanh_bits is None else tanh_table(tanh_bits)
            self._tables[tanh_bits] = constant(table, np.int16)
        found = self.build.gather(self._tables[tanh_bits], self.build.apply("ADD", data, 2**15), 0)
        return self.build.cast(found, np.int32)


@decomposes("QUANTIZED_16BIT_LSTM", into=_OPS)
def _basic_cell(build: NodeBuilder, node: Node) -> list[Tensor]:
    ints = _Integers(build, node)
    # The two are joined in opposite orders. That is how Android's cases have it, and how LiteRT
    # cuts up the weights that it hands to a driver.
    rows = build.concatenate([ints.steps("input"), ints.steps("hidden")], 1)
    weights = build.concatenate([ints.stacked("recurrent"), ints.stacked("weights")], 1)
    multiplier = scale_ratio(
        ints.tensors["weights_input"].scale, ints.tensors["input"].scale, GATE_SCALE
    )
    sums = ints.rescale(build.dense(rows, weights, ints.stacked("bias")), multiplier)
    admit, forget, candidate, emit = ints.split(ints.saturated(sums), GATES).values()

    added = ints.product(ints.logistic(admit), ints.tanh(candidate), _HIGH_HALF)
    kept = ints.product(ints.logistic(forget), ints.steps("cell"), _HIGH_HALF)
    cell = ints.sum(ints.rescale(added, _shift(4)), kept)
    squashed = ints.tanh(ints.saturated(build.apply("MUL", cell, 2)))
    hidden = ints.rescale(ints.product(ints.logistic(emit), squashed, _HIGH_HALF), _shift(8))
    return [build.cast(cell, np.int16), ints.stored(hidden, node.outputs[1], 128)]


class _Cell(_Integers):
    def __init__(self, build: NodeBuilder, node: Node) -> None:
        super().__init__(build, node)
        self.options = node.attributes_as(QuantizedRecurrence)
        self.gates = [gate for gate in GATES if self.has(f"weights_{gate}")]
        self.normalized = self.has("norm_output")
        self.scales = {
            gate: scale if self.normalized else GATE_SCALE
            for gate, scale in zip(GATES, self.options.gate_scales, strict=True)
        }
        self.cell_exponent = round(math.log2(self.tensors["cell"].scale))

    def step(self) -> list[Tensor]:
        """The new hidden and cell states, as they are stored."""
        bias = OMITTED if self.normalized else self.stacked("bias", self.gates)
        from_input = self.saturated(self._share("input", "weights", bias))
        sums = self.sum(from_input, self._share("hidden", "recurrent", OMITTED))

        # Gates are worked on side by side, but a peephole makes the last wait for the new cell.
        old, waits = self.steps("cell"), self.has("peephole_output")
        gates = self._opened(sums, self.gates[:-1] if waits else self.gates, old)
        forget = self.logistic(gates["forget"])
        if "input" in gates:
            admit = self.logistic(gates["input"])
        else:
            admit = self.build.apply("SUB", constant(ONE, np.int32), forget)
        added = self.product(admit, self.tanh(gates["cell"]), _shift(30 + self.cell_exponent))
        cell = self.sum(self.product(forget, old, _shift(15)), added)
        cell = self._clipped(cell, self.options.cell_clip, self.tensors["cell"])

        if waits:
            gates = self._opened(sums, ["output"], cell)
        hidden = self.product(
            self.logistic(gates["output"]),
            self.tanh(cell, 15 + self.cell_exponent),
            scale_ratio(2**-15, 2**-15, self.options.hidden_scale),
        )
        return [self._projected(hidden), self.build.cast(cell, np.int16)]

    def _share(self, source: str, stem: str, bias: Tensor) -> Tensor:
        scale = self.tensors[source].scale
        multipliers = [
            scale_ratio(self.tensors[f"{stem}_{gate}"].scale, scale, self.scales[gate])
            for gate in self.gates
        ]
        sums = self.build.dense(self.steps(source), self.stacked(stem, self.gates), bias)
        return self.rescale(sums, *multipliers)

    def _opened(self, sums: Tensor, gates: list[str], cell: Tensor) -> dict[str, Tensor]:
        """The inputs to the activations of these adjacent gates, in Q3.12."""
        units, first = cell.shape[1], self.gates.index(gates[0])
        values = self.build.take(sums, 1, range(first * units, (first + len(gates)) * units))
        if self.has("peephole_output"):
            seen = [self._peep(gate, cell) for gate in gates]
            values = self.sum(values, self.build.concatenate(seen, 1))
        if self.normalized:
            values = self._normalize(values, gates)
        return self.split(values, gates)

    def _peep(self, gate: str, cell: Tensor) -> Tensor:
        if gate == "cell":
            return constant(np.zeros(cell.shape), np.int32)
        name = f"peephole_{gate}"
        multiplier = scale_ratio(
            2.0**self.cell_exponent, self.tensors[name].scale, self.scales[gate]
        )
        return self.product(cell, self.steps(name), multiplier)

    def _normalize(self, values: Tensor, gates: list[str]) -> Tensor:
        build, apply = self.build, self.build.apply
        rows = build.reshape(values, (values.shape[0] * len(gates), -1))
        total = build.reduce("REDUCE_SUM", build.cast(rows, np.int64), 1)
        squares = build.reduce("REDUCE_SUM", build.cast(apply("MUL", rows, rows), np.int64), 1)
        standard = build.reshape(apply("STANDARDIZE", rows, total, squares), values.shape)
        weighted = apply("MUL", standard, self.stacked("norm", gates))
        rounded = self.rescale(apply("ADD", weighted, self.stacked("bias", gates)), _shift(10))
        scales = (self.tensors[f"norm_{gate}"].scale / GATE_SCALE for gate in gates)
        return self.saturated(self.rescale(rounded, *map(Multiplier.of, scales)))

    def _clipped(self, steps: Tensor, limit: float, state: Tensor) -> Tensor:
        bound = clip_in_steps(limit, state.scale, ONE)
        return self.build.clamp(steps, -bound, bound) if bound > 0 else steps

    def _projected(self, hidden: Tensor) -> Tensor:
        state, zero_point = self.tensors["hidden"], self.options.hidden_zero_point
        if not self.has("projection"):
            return self.stored(hidden, state, zero_point)
        sums = self.build.dense(
            # On the way to a projection, Android and LiteRT both subtract the zero point.
            self.build.clamp(hidden, zero_point - 128, zero_point + 127),
            self.steps("projection"),
            self.steps("projection_bias") if self.has("projection_bias") else OMITTED,
        )
        scale = self.tensors["projection"].scale
        steps = self.rescale(sums, scale_ratio(scale, self.options.hidden_scale, state.scale))
        clipped = self._clipped(steps, self.options.projection_clip, state)
        return self.stored(clipped, state, state.zero_point)


@decomposes("QUANTIZED_LSTM", into=[*_OPS, "REDUCE_SUM", "STANDARDIZE"])
def _full_cell(build: NodeBuilder, node: Node) -> list[Tensor]:
    hidden, cell = _Cell(build, node).step()
    return [hidden, cell, hidden]
