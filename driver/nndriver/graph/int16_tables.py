"""Tables for int16 activations.

LiteRT interpolates these functions from coarse tables, and is several steps from the exact value.
To stay within one step of it, they are defined the same way here.
"""

from collections.abc import Callable

import numpy as np

from nndriver.graph.ir import Node, Tensor
from nndriver.graph.quantized import Multiplier
from nndriver.model.types import Array

_CODES = np.arange(-(2**15), 2**15)


def _nearest(real: Array) -> Array:
    return np.asarray(np.floor(real + 0.5))


def _interpolated(function: Callable[[Array], Array], low: float, high: float) -> Array:
    """A positive function in Q0.15 for each of 65,536 inputs, from 512 chords fitted to it."""
    points = np.linspace(low, high, 1025)
    values = function(points) * 2**16 / (np.float32(2 / 65535).item() * 65535)
    knots = _nearest(values[::2])
    chord_error = _nearest((values[2::2] + knots[:-1]) / 2) - _nearest(values[1::2])
    knots[:-1] -= np.sign(chord_error) * _nearest(np.abs(chord_error) / 2)
    table = np.minimum(knots, 2**15 - 1).astype(np.int64)
    chord, along = np.divmod(np.arange(2**16), 128)
    return np.asarray(table[chord] + ((np.diff(table)[chord] * along + 64) >> 7), np.int32)


def softmax_powers(data: Tensor, beta: float) -> Array:
    """exp(-beta * scale * d) in Q0.15, for each distance d below the largest element."""
    multiplier = Multiplier.of(np.float32(data.scale * beta).item() / (10 / 65535))
    left, right = max(multiplier.exponent, 0), max(-multiplier.exponent, 0)
    product = (-np.minimum(np.arange(2**16) << left, 2**31) * multiplier.mantissa + 2**30) >> 31
    distances = (-product + (1 << right >> 1)) >> right
    return np.asarray(_interpolated(np.exp, -10, 0)[np.maximum(2**16 - 1 - distances, 0)])


def softmax_reciprocals() -> Array:
    """1 / (1 + x) in Q0.15, for 65,536 values of x from 0 to 1."""
    return _interpolated(lambda x: 1 / (1 + x), 0, 1)


def squashing_table(node: Node) -> Array:
    """LOGISTIC or TANH for each input. Both interpolate the logistic curve in steps of 1/24."""
    multiplier, shift = node.inputs[0].scale * 4096 * 3, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    scaled = (_CODES * int(min(multiplier, 2**40)) + (1 << shift >> 1)) >> shift
    curve = 1 / (1 + np.exp(-np.arange(-1, 257) / 24))
    knots = curve[1:-1] - np.diff(curve, 2) / 16  # Raised by half the sag of each chord.
    is_tanh = node.op == "TANH"
    height = np.interp(np.abs(scaled) / (256 if is_tanh else 512), np.arange(256), knots, right=1)
    signed = np.sign(scaled) * (height - 0.5)
    stored = signed * 2**16 if is_tanh else (signed + 0.5) * 2**15
    return np.asarray(np.clip(np.rint(stored), -32767 if is_tanh else 1, 32767), np.int16)
