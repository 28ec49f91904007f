"""Tables for int16 activations.

LiteRT interpolates these functions from coarse tables, and is several steps from the exact value.
To stay within one step of it, they are defined the same way here.
"""

import math
from collections.abc import Callable

import numpy as np

from nndriver.graph.ir import Node, Tensor
from nndriver.graph.quantized import Multiplier
from nndriver.model.types import Array
from nndriver.operators.attributes import Coefficient

_CODES = np.arange(-(2**15), 2**15)
_CHORD_LENGTH = 128

INTERPOLATED = ("LOGISTIC", "TANH", "EXP", "LOG", "RSQRT", "GELU")
"""The operators that have a `function_table`."""


def _nearest(real: Array) -> Array:
    return np.asarray(np.floor(real + 0.5))


def _chords(values: Array) -> tuple[Array, Array]:
    """65,536 values on 512 chords, fitted to samples at their ends and middles.

    Also which of them lie on a chord whose fit or slope overflows 16 bits.
    """
    knots = _nearest(values[::2])
    chord_error = _nearest((values[2::2] + knots[:-1]) / 2) - _nearest(values[1::2])
    knots[:-1] -= np.sign(chord_error) * _nearest(np.abs(chord_error) / 2)
    table = np.clip(np.nan_to_num(knots), -(2**15), 2**15 - 1).astype(np.int64)
    slopes, is_fit = np.diff(table), np.append(np.abs(chord_error) < 2**16, True)
    is_sound = is_fit[:-1] & is_fit[1:] & (np.abs(slopes) < 2**15)
    along = (slopes[:, None] * np.arange(_CHORD_LENGTH) + _CHORD_LENGTH // 2) // _CHORD_LENGTH
    return (table[:-1, None] + along).ravel(), ~is_sound.repeat(_CHORD_LENGTH)


def _interpolated(function: Callable[[Array], Array], low: float, high: float) -> Array:
    """A positive function in Q0.15 for each of 65,536 inputs, from 512 chords fitted to it."""
    points = np.linspace(low, high, 1025)
    values = function(points) * 2**16 / (np.float32(2 / 65535).item() * 65535)
    return _chords(values)[0].astype(np.int32)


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


def function_table(node: Node) -> Array:
    """The stored result for each input, from the lowest. Where a chord overflows, it is exact."""
    if node.op in ("LOGISTIC", "TANH"):
        return _squashing_table(node)
    scale = node.inputs[0].scale
    with np.errstate(all="ignore"):
        samples = _in_steps(node, _sample_points(scale))
        table, overflows = _chords(samples * 2**16 / (2**16 - 1))
        exact = _nearest(_in_steps(node, _CODES[overflows] * scale))
    table[overflows] = np.clip(exact, _CODES[0], _CODES[-1])
    return table.astype(np.int16)


def _sample_points(scale: float) -> Array:
    """The chords' ends and middles, rounded as LiteRT's are. Near a pole, that shows."""
    low, high = np.float32(scale) * _CODES[[0, -1]].astype(np.float32)
    step = (high - low) / 512
    ends = low + np.arange(513, dtype=np.float32) * step
    return np.stack([ends, ends + step / 2], axis=1).ravel()[:-1].astype(np.float64)


def _in_steps(node: Node, x: Array) -> Array:
    """The node's function in steps of its output. Outside its domain, it saturates."""
    scale = node.output.scale
    if node.op == "EXP":
        return np.asarray(np.exp(x) / scale)
    if node.op == "LOG":
        return np.where(x > 0, np.log(x) / scale, _CODES[0])
    if node.op == "RSQRT":
        return np.where(x > 0, 1 / np.sqrt(x) / scale, _CODES[-1])
    if node.attributes_as(Coefficient).value:
        share = 1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        share = np.vectorize(math.erfc, [float])(-x / math.sqrt(2))
    return np.asarray(x / 2 * share / scale)


def _squashing_table(node: Node) -> Array:
    """LOGISTIC or TANH for each input. Both interpolate the logistic curve in steps of 1/24."""
    is_tanh, scale = node.op == "TANH", node.inputs[0].scale
    for exponent in (-12, -11) if is_tanh else (-12,):  # LiteRT takes a scale near these for them.
        scale = 2.0**exponent if abs(math.log2(scale) - exponent) < 1e-3 else scale
    multiplier, shift = scale * 4096 * 3, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    scaled = (_CODES * int(min(multiplier, 2**40)) + (1 << shift >> 1)) >> shift
    curve = 1 / (1 + np.exp(-np.arange(-1, 257) / 24))
    knots = curve[1:-1] - np.diff(curve, 2) / 16  # Raised by half the sag of each chord.
    height = np.interp(np.abs(scaled) / (256 if is_tanh else 512), np.arange(256), knots, right=1)
    signed = np.sign(scaled) * (height - 0.5)
    stored = signed * 2**16 if is_tanh else (signed + 0.5) * 2**15
    return np.asarray(np.clip(np.rint(stored), -32767 if is_tanh else 1, 32767), np.int16)
