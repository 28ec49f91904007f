"""Decoders and encoders, through which one body serves every type.

A body works on float64 for float tensors, and on int64 for the others. For quantized tensors
those are steps of the scale: the stored integers with the zero point taken off.
"""

from collections.abc import Callable, Sequence

import numpy as np

from nndriver.graph.ir import Tensor
from nndriver.graph.quantized import Multiplier
from nndriver.model.types import Array

Body = Callable[..., Array | list[Array]]
"""A node's NumPy implementation: from the node and its stored inputs to its stored outputs."""

_INT32 = np.iinfo(np.int32)


def decode(tensor: Tensor, stored: Array) -> Array:
    """Widens stored values to float64, or to int64 with the zero point subtracted."""
    if tensor.is_float:
        return stored.astype(np.float64)
    return np.asarray(stored.astype(np.int64) - tensor.zero_point)


def encode(tensor: Tensor, numbers: Array) -> Array:
    """Narrows to the stored type: floats round, quantized integers saturate, plain ones wrap."""
    if tensor.quantization is not None:
        limits = np.iinfo(tensor.dtype)
        numbers = np.clip(numbers + tensor.zero_point, limits.min, limits.max)
    return np.asarray(numbers).astype(tensor.dtype)


def decode_real(tensor: Tensor, stored: Array) -> Array:
    """What the stored values stand for."""
    quantization = tensor.quantization
    if quantization is None:
        return decode(tensor, stored)
    shape = [-1 if axis == quantization.axis else 1 for axis in range(stored.ndim)]
    return np.asarray(decode(tensor, stored) * np.reshape(quantization.scales, shape))


def encode_real(tensor: Tensor, real: Array) -> Array:
    if tensor.quantization is None:
        return encode(tensor, real)
    return encode(tensor, round_half_away(real / tensor.scale))


def round_half_away(real: Array) -> Array:
    """Rounds ties away from zero. NaN becomes 0, and infinities become the largest numbers."""
    wide = np.asarray(real, np.float64)
    return np.asarray(np.nan_to_num(np.trunc(wide + np.copysign(0.5, wide))))


def divide_half_away(dividend: Array, divisor: Array | int) -> Array:
    return np.asarray(np.sign(dividend) * ((np.abs(dividend) + divisor // 2) // divisor))


def rescale(integers: Array, multiplier: Multiplier | Sequence[Multiplier]) -> Array:
    """LiteRT's fixed-point product, which rounds twice. A sequence runs along the last axis."""
    if isinstance(multiplier, Multiplier):
        mantissa, exponent = np.array(multiplier.mantissa), np.array(multiplier.exponent)
    else:
        mantissa = np.array([each.mantissa for each in multiplier])
        exponent = np.array([each.exponent for each in multiplier])
    left, right = np.maximum(exponent, 0), np.maximum(-exponent, 0)
    if left.any():
        integers = np.clip(integers << left, _INT32.min, _INT32.max)
    high = (integers * mantissa + 2**30) >> 31
    half = (1 << right) >> 1
    return np.asarray((high + half - ((high < 0) & (right > 0))) >> right)


def rescale_wide(integers: Array, multipliers: Sequence[Multiplier]) -> Array:
    """Like `rescale`, for 64-bit sums and 15-bit multipliers. It rounds only once."""
    mantissa = np.array([each.mantissa for each in multipliers])
    shift = np.array([15 - each.exponent for each in multipliers])
    return np.asarray((integers * mantissa + (1 << shift - 1)) >> shift)


def in_steps_of(target: Tensor, source: Tensor, stored: Array, guard_bits: int = 0) -> Array:
    """The source's numbers on the target's scale, ready for `encode`."""
    numbers = decode(source, stored)
    if source.quantization is None or source.scale == target.scale:
        return numbers
    return rescale(
        numbers << guard_bits, Multiplier.of(source.scale / target.scale / 2**guard_bits)
    )
