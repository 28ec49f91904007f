"""Scatters, segments and WHERE. They work on stored values, and combine them in their order."""

import numpy as np

from nndriver.backend.contract import illegal_value
from nndriver.budget import Charge
from nndriver.graph.decompositions.generators import segment_identity
from nndriver.graph.ir import Node
from nndriver.model.structure import check_size
from nndriver.model.types import Array
from nndriver.operators.scattering import BAD_SEGMENTS, UNSORTED_SEGMENTS
from nndriver_reference.codecs import Body
from nndriver_reference.movement import check_indexes

_FOLDS = dict(zip(UNSORTED_SEGMENTS, (np.add, np.multiply, np.fmax, np.fmin), strict=True))


def where(node: Node, condition: Array) -> Array:
    count = int(np.count_nonzero(condition))
    check_size((count, condition.ndim), 8)
    with Charge(3 * 8 * count * condition.ndim, "the indexes that it finds"):
        return np.argwhere(condition).astype(np.int64, copy=False)


def scatter(node: Node, indexes: Array, updates: Array) -> Array:
    result, depth = np.zeros(node.output.shape, updates.dtype), indexes.shape[-1]
    check_indexes(node, indexes, result.shape[:depth])
    np.add.at(result, tuple(np.moveaxis(indexes, -1, 0)), updates)
    return result


def sum_sorted_segments(node: Node, data: Array, ids: Array) -> Array:
    if ids[0] or not np.isin(np.diff(ids), (0, 1)).all():
        raise illegal_value(node, BAD_SEGMENTS)
    result = np.zeros((ids[-1] + 1, *data.shape[1:]), data.dtype)
    np.add.at(result, ids, data)
    return result


def fold_segments(node: Node, data: Array, ids: Array) -> Array:
    """An element with a negative id is left out."""
    result, used = np.full(node.output.shape, segment_identity(node), data.dtype), ids >= 0
    check_indexes(node, ids[used], len(result))
    _FOLDS[node.op].at(result, ids[used], data[used])
    return result


BODIES: dict[str, Body] = {
    "WHERE": where,
    "SCATTER_ND": scatter,
    "SEGMENT_SUM": sum_sorted_segments,
    **dict.fromkeys(UNSORTED_SEGMENTS, fold_segments),
}
