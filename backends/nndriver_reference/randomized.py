"""Hashing and sampling."""

import secrets
from functools import partial

import numpy as np

from nndriver.backend.contract import illegal_value
from nndriver.graph import draws
from nndriver.graph.ir import OMITTED, Node
from nndriver.model.types import Array
from nndriver.operators.attributes import Projection
from nndriver_reference.codecs import Body
from nndriver_reference.fingerprint import fingerprints


def project(node: Node, seeds: Array, data: Array, weights: Array) -> Array:
    """A bit is the sign of the weighted sum of the hashes of its seed followed by each row."""
    options = node.attributes_as(Projection)
    prefixes = seeds.astype("<f4").reshape(-1, 1).view(np.uint8)
    rows = np.ascontiguousarray(data).reshape(len(data), -1).view(np.uint8)
    factors = np.ones(len(rows)) if node.inputs[2] is OMITTED else weights.astype(np.float64)
    sums = np.zeros(len(prefixes))
    for row, factor in zip(rows, factors, strict=True):
        keys = np.hstack([prefixes, np.tile(row, (len(prefixes), 1))])
        sums += fingerprints(keys).view(np.int64) * factor
    bits = (sums > 0).reshape(seeds.shape)
    if options.dense:
        return bits.ravel().astype(np.int32)
    functions, width = seeds.shape
    offsets = (np.arange(functions) << width) * options.offsets
    return np.asarray(bits @ (1 << np.arange(width)[::-1]) + offsets).astype(np.int32)


def _fractions(seeds: Array, count: int) -> Array:
    start = int.from_bytes(seeds.astype(">i4").tobytes()) or secrets.randbits(64)
    state = np.arange(1, count + 1, dtype=np.uint64) * draws.STEP + start
    for shift, factor in draws.ROUNDS:
        state = (state ^ state >> shift) * factor
    return (state >> 11) / 2**53


def multinomial(node: Node, logits: Array, seeds: Array) -> Array:
    """As on Android, a class whose logit is not finite is never drawn."""
    possible = np.isfinite(logits)
    if not possible.any(axis=1).all():
        raise illegal_value(node, draws.NO_CLASS)
    wide = np.where(possible, logits.astype(np.float64), -np.inf)
    shares = np.exp(wide - wide.max(axis=1, keepdims=True))
    totals, fractions = shares.cumsum(axis=1), _fractions(seeds, node.output.size)
    drawn = fractions.reshape(node.output.shape) * totals[:, -1:]
    return np.array([*map(partial(np.searchsorted, side="right"), totals, drawn)], np.int32)


BODIES: dict[str, Body] = {"LSH_PROJECTION": project, "RANDOM_MULTINOMIAL": multinomial}
