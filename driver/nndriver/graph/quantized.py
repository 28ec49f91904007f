"""The constants of quantized arithmetic, on which backends must agree. See docs/numerics.md."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nndriver.graph.ir import Node, Tensor
from nndriver.model.types import Array
from nndriver.operators.attributes import Clamp

SOFTMAX_FRACTION_BITS = 24
CONCATENATION_GUARD_BITS = 14
"""LiteRT rescales the parts in float. Spare bits keep two roundings from moving the result."""


@dataclass(frozen=True)
class Multiplier:
    """A positive real number as mantissa * 2**(exponent - 31), with a mantissa below 2**31."""

    mantissa: int
    exponent: int

    @classmethod
    def of(cls, real: float) -> "Multiplier":
        fraction, exponent = math.frexp(real)
        mantissa = math.floor(fraction * 2**31 + 0.5)
        if mantissa == 2**31:
            mantissa, exponent = 2**30, exponent + 1
        if exponent < -31:
            return cls(0, 0)
        return cls(mantissa, exponent) if exponent <= 31 else cls(2**31 - 1, 31)

    def narrowed(self) -> "Multiplier":
        """With 15 bits of mantissa, as it multiplies the 64-bit sums of int16 layers."""
        return Multiplier(min((self.mantissa + 2**15) >> 16, 2**15 - 1), min(self.exponent, 14))


@dataclass(frozen=True)
class Addition:
    """Both operands are shifted left and brought to one scale, then the sum to the output's."""

    shift: int
    first: Multiplier
    second: Multiplier
    result: Multiplier

    @classmethod
    def of(cls, node: Node) -> "Addition":
        first, second = node.inputs
        shift = 20 if first.dtype.itemsize == 1 else 15
        common = 2 * max(first.scale, second.scale)
        return cls(
            shift,
            Multiplier.of(first.scale / common),
            Multiplier.of(second.scale / common),
            Multiplier.of(common / (2**shift * node.output.scale)),
        )


@dataclass(frozen=True)
class SquaredDifference:
    """For int16, whose pairs are too many for a table.

    The weights bring both operands to steps of the root of the output's scale, in fixed point. The
    difference is capped where its square must saturate, and loses bits so that the square fits.
    """

    first: int
    second: int

    FRACTION_BITS: ClassVar[int] = 32
    DROPPED_BITS: ClassVar[int] = 10
    CAP: ClassVar[int] = 2 ** (FRACTION_BITS + 8)
    SQUARE_FRACTION_BITS: ClassVar[int] = 2 * (FRACTION_BITS - DROPPED_BITS)

    @classmethod
    def of(cls, node: Node) -> "SquaredDifference":
        unit = math.sqrt(node.output.scale) / 2**cls.FRACTION_BITS
        return cls(*(round(each.scale / unit) for each in node.inputs))


@dataclass(frozen=True)
class Quotient:
    """For int16 DIV: the result is `dividend * weight / (divisor << shift)`, rounded once."""

    weight: int
    shift: int

    @classmethod
    def of(cls, node: Node) -> "Quotient":
        first, second = node.inputs
        ratio = min(first.scale / (second.scale * node.output.scale), 2**31)  # Then it saturates.
        shift = min(44 - math.frexp(ratio)[1], 40)
        return cls(round(ratio * 2**shift), shift)


def comparison_weights(node: Node) -> tuple[int, int]:
    """Integers by which two int16 operands compare exactly as their real values do."""
    (first, high), (second, low) = (math.frexp(each.scale) for each in node.inputs)
    apart = min(max(high - low, -17), 17)  # From there, one step outweighs the other's range.
    weights = round(first * 2**24) << max(apart, 0), round(second * 2**24) << max(-apart, 0)
    return weights[0] // math.gcd(*weights), weights[1] // math.gcd(*weights)


@dataclass(frozen=True)
class Summation:
    """A sum of many elements is shifted right until it fits 32 bits, and then rescaled."""

    shift: int
    multiplier: Multiplier

    @classmethod
    def of(cls, node: Node, count: int, divisor: int) -> "Summation":
        data = node.inputs[0]
        shift = max(count.bit_length() + 8 * data.dtype.itemsize - 31, 0)
        return cls(shift, Multiplier.of(2**shift * data.scale / (node.output.scale * divisor)))


def channel_multipliers(node: Node) -> list[Multiplier]:
    """The factor from a layer's sums to its stored output, for each output channel."""
    data, weights = node.inputs[:2]
    assert weights.quantization is not None
    found = [Multiplier.of(data.scale * s / node.output.scale) for s in weights.quantization.scales]
    if data.dtype.itemsize == 2:
        found = [each.narrowed() for each in found]
    return found * (node.output.shape[-1] // len(found))


def stored_bounds(clamp: Clamp, tensor: Tensor) -> tuple[int, int]:
    """A clamp's bounds as stored values of the tensor."""
    limits = np.iinfo(tensor.dtype)
    scale = np.float32(tensor.scale if tensor.quantization else 1)

    def stored(bound: float) -> int:
        with np.errstate(over="ignore"):
            steps = float(np.float32(bound) / scale)
        if math.isinf(steps):
            return limits.max if steps > 0 else limits.min
        rounded = int(math.copysign(math.floor(abs(steps) + 0.5), steps))
        return min(max(rounded + tensor.zero_point, limits.min), limits.max)

    return stored(clamp.low), stored(clamp.high)


def softmax_table(data: Tensor, beta: float) -> Array:
    """exp(-beta * scale * d) in fixed point, for each distance d below the largest element."""
    distances = np.arange(256)
    table = np.exp(-beta * data.scale * distances) * 2**SOFTMAX_FRACTION_BITS
    return np.asarray(np.rint(table), np.int32)


def softmax_steps(output: Tensor) -> int:
    """How many steps of the output make a probability of 1, in 1/256ths."""
    return min(round(256 / output.scale), 2**37)
