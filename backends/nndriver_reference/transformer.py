"""Norms, attention, cache updates and layers with narrow weights."""

import numpy as np

from nndriver.graph.ir import Node
from nndriver.model.narrow import widen
from nndriver.model.types import Array
from nndriver.operators.attributes import Attention, NarrowWeights, Norm
from nndriver_reference.codecs import Body, encode
from nndriver_reference.movement import check_indexes, region

WIDENED_AT_ONCE = 2**20
"""About how many weights are widened at a time, so that a layer is never held in float."""


def _normalized(node: Node, rows: Array, gain: Array) -> Array:
    power = np.mean(rows**2, -1, keepdims=True)
    result: Array = rows / np.sqrt(power + node.attributes_as(Norm).epsilon)
    return result * gain if gain.size else result


def rms_norm(node: Node, data: Array, gain: Array) -> Array:
    return encode(node.output, _normalized(node, data.astype(np.float64), gain))


def layer_norm(node: Node, data: Array, gain: Array, bias: Array) -> Array:
    result = _normalized(node, data - data.mean(-1, np.float64, keepdims=True), gain)
    return encode(node.output, result + bias if bias.size else result)


def attention(node: Node, queries: Array, keys: Array, values: Array, mask: Array) -> Array:
    options, (batch, length, heads, _) = node.attributes_as(Attention), queries.shape
    masks = np.broadcast_to(mask if mask.size else 0.0, (batch, heads, length, keys.shape[1]))
    result = np.zeros(node.output.shape)
    for row, head in np.ndindex(batch, heads):
        group = head // (heads // keys.shape[2])
        scores = options.scale * (queries[row, :, head].astype(np.float64) @ keys[row, :, group].T)
        if options.logit_cap:
            scores = options.logit_cap * np.tanh(scores / options.logit_cap)
        # Rounded as a model's own sum is, in which a mask such as -1e9 swallows the score.
        scores = (scores + masks[row, head]).astype(np.float32).astype(np.float64)
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        result[row, :, head] = powers / powers.sum(-1, keepdims=True) @ values[row, :, group]
    return encode(node.output, result)


def update_slice(node: Node, operand: Array, update: Array, starts: Array) -> Array:
    result, last = np.array(operand), np.subtract(operand.shape, update.shape, dtype=np.int64)
    result[region(tuple(np.clip(starts, 0, last)), update.shape)] = update
    return result


def _widened_rows(node: Node, stored: tuple[Array, ...], rows: slice | Array) -> Array:
    options = node.attributes_as(NarrowWeights)
    return widen(options.encoding, options.depth, *(x[rows] if x.size else x for x in stored))


def weight_only_fully_connected(
    node: Node, data: Array, weights: Array, scales: Array, zero_points: Array, bias: Array
) -> Array:
    depth = node.attributes_as(NarrowWeights).depth
    rows, step = data.astype(np.float64).reshape(-1, depth), max(WIDENED_AT_ONCE // depth, 1)
    sums = np.zeros((len(rows), len(weights)))
    for start in range(0, len(weights), step):
        some = slice(start, start + step)
        kernel = _widened_rows(node, (weights, scales, zero_points), some)
        sums[:, some] = rows @ kernel.astype(np.float64).T
    return encode(node.output, sums + bias if bias.size else sums).reshape(node.output.shape)


def weight_only_gather(node: Node, indexes: Array, *stored: Array) -> Array:
    check_indexes(node, indexes, len(stored[0]))
    return _widened_rows(node, stored, indexes.reshape(-1)).reshape(node.output.shape)


BODIES: dict[str, Body] = {
    "RMS_NORM": rms_norm,
    "LAYER_NORM": layer_norm,
    "ATTENTION": attention,
    "DYNAMIC_UPDATE_SLICE": update_slice,
    "WEIGHT_ONLY_FULLY_CONNECTED": weight_only_fully_connected,
    "WEIGHT_ONLY_GATHER": weight_only_gather,
}
