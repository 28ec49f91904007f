"""Recurrent layers, unrolled over time. One product applies the input weights to all steps."""

import math
from dataclasses import dataclass

import numpy as np

from nndriver import limits
from nndriver.budget import OBJECT_BYTES, check_room
from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.hybrid import HYBRID_OPS, dequantized, rounded_to_8_bits
from nndriver.graph.decompositions.registry import decomposes
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.operators.attributes import Recurrence
from nndriver.operators.elementwise import FUSED_ACTIVATIONS
from nndriver.operators.recurrent import DIRECTIONS, GATES, tensor_names

_OPS = (
    *HYBRID_OPS,
    *("CAST", "FULLY_CONNECTED", "CONCATENATION", "SLICE", "TRANSPOSE"),
    *("LOGISTIC", "TANH", "MEAN", "RSQRT", "REDUCE_SUM"),
)
_NORM_EPSILON = 1e-8


@dataclass(frozen=True)
class _Layer:
    """One direction of a layer. Float16 is widened, so that only its results are rounded."""

    build: NodeBuilder
    node: Node
    prefix: str = ""

    @property
    def options(self) -> Recurrence:
        return self.node.attributes_as(Recurrence)

    def stored(self, name: str) -> Tensor:
        names = tensor_names(self.node.op, len(self.node.inputs))
        tensors = dict(zip(names, self.node.inputs, strict=True))
        return tensors.get(self.prefix + name, tensors.get(name, OMITTED))

    def has(self, name: str) -> bool:
        return self.stored(name) is not OMITTED

    def tensor(self, *names: str) -> Tensor:
        """The named operand as float32, or several of them stacked."""
        parts = [
            self.build.cast(dequantized(self.build, self.stored(n)), np.float32) for n in names
        ]
        return self.build.concatenate(parts, 0)

    def product(
        self, rows: Tensor, weights: Tensor, hybrid: bool, bias: Tensor = OMITTED
    ) -> Tensor:
        if hybrid:
            rows = rounded_to_8_bits(
                self.build, rows, rows.shape[-1], self.options.asymmetric_inputs
            )
        return self.build.dense(rows, weights, bias)

    def activate(self, data: Tensor) -> Tensor:
        code = self.options.activation
        if code in FUSED_ACTIVATIONS:
            return self.build.apply("CLAMP", data, attributes=FUSED_ACTIVATIONS[code])
        return self.build.apply("TANH" if code == 4 else "LOGISTIC", data) if code else data

    def clip(self, data: Tensor, limit: float) -> Tensor:
        return self.build.clamp(data, -limit, limit) if limit > 0 else data


class _Cell:
    """An RNN cell, and what an LSTM cell shares with one."""

    def __init__(self, layer: _Layer, suffixes: list[str]) -> None:
        self.layer, self.build = layer, layer.build
        self._suffixes = suffixes
        self.hybrid = layer.stored(f"weights{suffixes[-1]}").quantization is not None
        self.recurrent = self.stacked("recurrent")
        self.state = [layer.tensor("hidden")]

    def stacked(self, stem: str) -> Tensor:
        return self.layer.tensor(*(stem + suffix for suffix in self._suffixes))

    def bias(self) -> Tensor:
        return self.stacked("bias")

    def input_shares(self) -> Tensor:
        layer = self.layer
        weighted = layer.has(f"auxiliary{self._suffixes[-1]}")
        reads_auxiliary = (
            layer.prefix == DIRECTIONS[1] and layer.has("second_input") and not weighted
        )
        source = layer.tensor("second_input" if reads_auxiliary else "input")
        shares = layer.product(source, self.stacked("weights"), self.hybrid, self.bias())
        if not weighted:
            return shares
        extra = layer.product(layer.tensor("second_input"), self.stacked("auxiliary"), self.hybrid)
        return self.build.apply("ADD", shares, extra)

    def total(self, share: Tensor) -> Tensor:
        return self.build.apply(
            "ADD", self.layer.product(self.state[0], self.recurrent, self.hybrid), share
        )

    def step(self, share: Tensor) -> None:
        self.state = [self.layer.activate(self.total(share))]


class _LstmCell(_Cell):
    def __init__(self, layer: _Layer) -> None:
        self.gates = [gate for gate in GATES if layer.has(f"weights_{gate}")]
        super().__init__(layer, [f"_{gate}" for gate in self.gates])
        self.state.append(layer.tensor("cell"))
        stems = [f"{stem}_{gate}" for stem in ("peephole", "norm", "bias") for gate in self.gates]
        names = (*stems, "projection", "projection_bias")
        self._tensors = {name: layer.tensor(name) for name in names if layer.has(name)}

    def bias(self) -> Tensor:
        return OMITTED if self.layer.has("norm_output") else super().bias()

    def step(self, share: Tensor) -> None:
        layer, apply, cell = self.layer, self.build.apply, self.state[1]
        total = self.total(share)
        forget = apply("LOGISTIC", self._gate(total, "forget", cell))
        if "input" in self.gates:
            admit = apply("LOGISTIC", self._gate(total, "input", cell))
        else:
            admit = apply("SUB", constant(1, np.float32), forget)
        candidate = layer.activate(self._gate(total, "cell", cell))
        cell = apply("ADD", apply("MUL", forget, cell), apply("MUL", admit, candidate))
        cell = layer.clip(cell, layer.options.cell_clip)
        hidden = apply(
            "MUL", apply("LOGISTIC", self._gate(total, "output", cell)), layer.activate(cell)
        )
        if "projection" in self._tensors:
            bias = self._tensors.get("projection_bias", OMITTED)
            hidden = layer.product(hidden, self._tensors["projection"], self.hybrid, bias)
            hidden = layer.clip(hidden, layer.options.projection_clip)
        self.state = [hidden, cell]

    def _gate(self, total: Tensor, gate: str, cell: Tensor) -> Tensor:
        build, apply, tensors = self.build, self.build.apply, self._tensors
        start = self.gates.index(gate) * cell.shape[1]
        value = build.take(total, 1, range(start, start + cell.shape[1]))
        if f"peephole_{gate}" in tensors:
            value = apply("ADD", value, apply("MUL", cell, tensors[f"peephole_{gate}"]))
        if "norm_output" not in tensors:
            return value
        centred = apply("SUB", value, build.reduce("MEAN", value, 1))
        variance = build.reduce("MEAN", apply("MUL", centred, centred), 1)
        normal = apply("MUL", centred, apply("RSQRT", apply("ADD", variance, _NORM_EPSILON)))
        return apply("ADD", apply("MUL", normal, tensors[f"norm_{gate}"]), tensors[f"bias_{gate}"])


def _unrolled(layer: _Layer) -> tuple[Tensor, list[Tensor]]:
    """The hidden values of every step, and the last state."""
    build = layer.build
    cell = _LstmCell(layer) if layer.node.op.endswith("LSTM") else _Cell(layer, [""])
    shares = cell.input_shares()
    if len(shares.shape) == 2:
        cell.step(shares)
        return cell.state[0], cell.state
    axis = 0 if layer.options.time_major else 1
    times = range(shares.shape[axis])
    hidden, before = {}, len(build.nodes)
    for time in reversed(times) if layer.prefix == DIRECTIONS[1] else times:
        share = build.take(shares, axis, range(time, time + 1))
        cell.step(build.reshape(share, (-1, shares.shape[2])))
        hidden[time] = build.reshape(cell.state[0], (*share.shape[:2], -1))
        if len(hidden) == 1:
            count = (len(build.nodes) - before) * len(times)
            limits.check("operations", count, f"its {len(times)} time steps, once unrolled")
            check_room(count * OBJECT_BYTES, "its time steps")
    return build.concatenate([hidden[time] for time in times], axis), cell.state


@decomposes(
    *("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"),
    *("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"),
    into=_OPS,
)
def _recurrent(build: NodeBuilder, node: Node) -> list[Tensor]:
    prefixes = DIRECTIONS if node.op.startswith("BI") else ("",)
    directions = [_unrolled(_Layer(build, node, prefix)) for prefix in prefixes]
    sequences = [sequence for sequence, _ in directions]
    states = [part for _, state in directions for part in state]
    if node.attributes_as(Recurrence).merge_outputs:
        sequences = [build.concatenate(sequences, 2)]
    if node.op == "LSTM":  # Its first output is scratch space.
        results = [
            constant(np.broadcast_to(0, node.outputs[0].shape), np.float32),
            *states,
            *sequences,
        ]
    else:
        results = states + sequences if node.op == "RNN" else sequences + states
    return [
        build.cast(each, output.dtype) for each, output in zip(results, node.outputs, strict=False)
    ]


@decomposes("SVDF", into=[*_OPS, "PAD"])
def _svdf(build: NodeBuilder, node: Node) -> list[Tensor]:
    layer = _Layer(build, node)
    hybrid = layer.stored("feature_weights").quantization is not None
    features = layer.product(layer.tensor("input"), layer.tensor("feature_weights"), hybrid)
    memory = build.reshape(layer.tensor("state"), (*features.shape, -1))
    length = layer.stored("time_weights").shape[1]
    room = memory.shape[2] - (length - 1)
    older = build.take(memory, 2, range(length - 1))
    memory = build.concatenate([older, build.reshape(features, (*features.shape, 1))], 2)
    weighted = build.apply("MUL", memory, layer.tensor("time_weights"))
    units = math.prod(node.outputs[1].shape)
    total = build.reduce("REDUCE_SUM", build.reshape(weighted, (units, -1)), 1)
    total = build.reshape(total, node.outputs[1].shape)
    if layer.has("bias"):
        total = build.apply("ADD", total, layer.tensor("bias"))
    # The HAL keeps the state already shifted, with any room for the next features at its end.
    state = build.pad(build.take(memory, 2, range(1, length)), [(0, 0), (0, 0), (0, room)])
    return [build.cast(each, node.outputs[0].dtype) for each in (state, layer.activate(total))]
