"""RESCALE and STANDARDIZE, the fixed-point nodes that only the integer LSTMs use."""

import numpy as np

from nndriver.graph.ir import Node
from nndriver.graph.quantized import Multiplier
from nndriver.model.types import Array
from nndriver_reference.codecs import Body, rescale


def rescale_columns(node: Node, data: Array, mantissas: Array, exponents: Array) -> Array:
    multipliers = list(map(Multiplier, mantissas.tolist(), exponents.tolist()))
    return rescale(data.astype(np.int64), multipliers).astype(np.int32)


def _inverse_root(number: int) -> Multiplier:
    """Five of Newton's steps in Q3.28 from a guess of 1, which is as exact as Android's is."""
    if number <= 1:
        return Multiplier(2**31 - 1, 0)

    def times(first: int, second: int) -> int:
        return (first * second + 2**30) >> 31

    quadruplings = (29 - number.bit_length()) // 2  # They bring it into [2**27, 2**29).
    scaled = number << 2 * quadruplings if quadruplings >= 0 else number >> -2 * quadruplings
    half, root = (scaled // 2 + 1) // 2, 2**28
    for _ in range(5):
        cube = min(times(times(root, root), root) << 6, 2**31 - 1)
        root = (times(3 * 2**27, root) - times(half, cube)) << 3
    root, exponent = times(root, round(2**30.5)), quadruplings - 11
    return Multiplier(root << max(exponent, 0), min(exponent, 0))


def standardized(rows: Array, least_variance: int = 0) -> Array:
    """Each row's (x - mean) / deviation, with 10 bits of fraction."""
    count, results = rows.shape[1], []
    for row in rows.astype(np.int64):
        total, square = int(row.sum()), int(row @ row)
        mean = int(np.sign(total)) * (abs(total) * 2**10 // count)
        variance = (square * (2**20 // count) - mean**2) >> 20
        factor = _inverse_root(variance if variance > 0 else least_variance)
        results.append(rescale(row * 2**10 - mean, factor))
    return np.array(results, np.int32)


def standardize(node: Node, rows: Array, totals: Array, squares: Array) -> Array:
    return standardized(rows)


BODIES: dict[str, Body] = {"RESCALE": rescale_columns, "STANDARDIZE": standardize}
