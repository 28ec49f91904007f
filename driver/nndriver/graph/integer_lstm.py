"""What backends must agree on in QUANTIZED_SEQUENCE_LSTM: its multipliers and its bounds."""

import math
from dataclasses import dataclass

import numpy as np

from nndriver.graph.gate_tables import ONE
from nndriver.graph.ir import OMITTED, Node
from nndriver.graph.quantized import Multiplier
from nndriver.operators.attributes import QuantizedRecurrence
from nndriver.operators.quantized_recurrent import by_name
from nndriver.operators.recurrent import GATES

GATE_SCALE = 2**-12
_VARIANCE_PER_NORM_SCALE = 10_000


def scale_ratio(first: float, second: float, divisor: float) -> Multiplier:
    """A ratio of scales, computed in float32 as Android and LiteRT do."""
    with np.errstate(over="ignore"):
        real = np.float32(first) * np.float32(second) / np.float32(divisor)
    return Multiplier.of(min(float(real), 2.0**31))


def clip_in_steps(limit: float, scale: float, most: int) -> int:
    """0 stands for no clip."""
    with np.errstate(over="ignore"):
        return int(min(float(np.float32(limit) / np.float32(scale)), most)) if limit > 0 else 0


@dataclass(frozen=True)
class Gate:
    """The multipliers that bring each of a gate's terms to its scale."""

    name: str
    input: Multiplier
    recurrent: Multiplier
    peephole: Multiplier | None
    norm: Multiplier | None
    least_variance: int
    """It replaces a variance of 0."""


@dataclass(frozen=True)
class IntegerLstm:
    """With int16 activations, sums have 64 bits, and their multipliers are `narrowed`."""

    gates: tuple[Gate, ...]
    time_major: bool
    cell_exponent: int
    cell_clip: int
    hidden: Multiplier
    hidden_range: tuple[int, int]
    """In steps, of the product of the output gate and the squashed cell."""
    projection: Multiplier | None
    output_range: tuple[int, int]
    """Of the stored values."""
    output_zero_point: int
    """What is added to the last product's steps."""
    state_zero_point: int

    @classmethod
    def of(cls, node: Node) -> "IntegerLstm":
        tensors, options = by_name(node.op, node.inputs), node.attributes_as(QuantizedRecurrence)
        scales = {name: each.scale for name, each in tensors.items() if each.quantization}
        state, limits = tensors["hidden"], np.iinfo(tensors["hidden"].dtype)
        exponent, zero_point = round(math.log2(scales["cell"])), options.hidden_zero_point

        def of_sum(weights: str, source: float, target: float) -> Multiplier:
            multiplier = scale_ratio(scales[weights], source, target)
            return multiplier.narrowed() if state.dtype == np.int16 else multiplier

        def gate(name: str, normalized_scale: float) -> Gate:
            norm, peephole = scales.get(f"norm_{name}"), scales.get(f"peephole_{name}")
            scale = normalized_scale if norm else GATE_SCALE
            return Gate(
                name,
                of_sum(f"weights_{name}", scales["input"], scale),
                of_sum(f"recurrent_{name}", state.scale, scale),
                scale_ratio(2.0**exponent, peephole, scale) if peephole else None,
                Multiplier.of(norm / GATE_SCALE) if norm else None,
                int(np.float32(min(_VARIANCE_PER_NORM_SCALE * (norm or 0), 2**30))),
            )

        projection, clip = None, 0
        if tensors["projection"] is not OMITTED:
            projection = of_sum("projection", options.hidden_scale, state.scale)
            clip = clip_in_steps(options.projection_clip, node.outputs[0].scale, limits.max)
        offset = zero_point if projection else -zero_point  # LiteRT subtracts it for a projection.
        pairs = zip(GATES, options.gate_scales, strict=True)
        return cls(
            tuple(gate(name, scale) for name, scale in pairs if f"weights_{name}" in scales),
            options.time_major,
            exponent,
            clip_in_steps(options.cell_clip, scales["cell"], ONE),
            scale_ratio(2**-15, 2**-15, options.hidden_scale),
            (limits.min + offset, limits.max + offset),
            projection,
            (-clip, clip) if clip else (limits.min, limits.max),
            state.zero_point if projection else zero_point,
            state.zero_point,
        )
