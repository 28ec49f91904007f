"""The logistic function and tanh as the integer LSTMs define them, for every int16 input.

Android and LiteRT work them out in 16-bit fixed point, which ends several steps from the exact
value. A cell state shows those steps, so the tables are made by the same roundings. Results are in
Q0.15, and a table starts at the input -32768.
"""

import math
from functools import cache

import numpy as np

from nndriver.model.types import Array

ONE = 2**15 - 1
_CODES = np.arange(-(2**15), 2**15)


def _fixed(real: float, fraction_bits: int = 15) -> int:
    return round(math.ldexp(real, fraction_bits))


def _times(first: Array, second: Array | int) -> Array:
    """A fixed-point product, whose integer bits are those of both factors together."""
    return np.asarray(first * second + 2**14, np.int64) >> 15


def _halved(values: Array, times: int) -> Array:
    return np.asarray(np.sign(values) * ((np.abs(values) + (1 << times >> 1)) >> times))


def _saturated(values: Array) -> Array:
    return np.clip(values, -ONE - 1, ONE)


def _decay(distances: Array, integer_bits: int) -> Array:
    """exp(-d): a Taylor series within a quarter, times a factor for each bit of the quarters."""
    quarter = 1 << 13 - integer_bits
    quarters, rest = np.divmod(distances - 1, quarter)
    x = _fixed(1 / 8) - ((rest + 1) << integer_bits)
    square = _times(x, x)
    higher = _times(_halved(_times(square, square), 2) + _times(square, x), _fixed(1 / 3))
    middle = _fixed(math.exp(-1 / 8))
    result = _saturated(middle + _times(x + _halved(higher + square, 1), middle))
    for bit in range(7):
        factor = _fixed(math.exp(-(2**bit) / 4))
        result = np.where(quarters >> bit & 1, _times(result, factor), result)
    return np.where(distances == 0, ONE, np.where(quarters >= 2**7, 0, result))


def _doubled_reciprocal(x: Array) -> Array:
    """2 / (1 + x) in Q2.13, by three of Newton's steps."""
    divisor = (x + ONE + 1) >> 1
    guess = _fixed(48 / 17, 13) + _times(divisor, _fixed(-32 / 17, 13))
    for _ in range(3):
        guess = guess + 4 * _times(guess, 2**13 - _times(divisor, guess))
    return np.asarray(guess)


@cache
def logistic_table() -> Array:
    """The logistic function of each int16 input, which is read as Q3.12."""
    upper = _saturated(2 * _doubled_reciprocal(_decay(np.abs(_CODES), 3)))
    return np.select([_CODES > 0, _CODES < 0], [upper, ONE - upper], 2**14).astype(np.int16)


@cache
def tanh_table(integer_bits: int) -> Array:
    height = 4 * (_doubled_reciprocal(_decay(np.abs(_CODES), integer_bits + 1)) - 2**13)
    return np.asarray(np.sign(_CODES) * _saturated(height), np.int16)
