"""From a model's outputs to the rows that Frigate expects."""

from collections.abc import Sequence

import numpy as np

from nndriver.errors import require
from nndriver.interface import TensorInfo
from nndriver.model.types import Array
from nndriver.server.frontends.frigate.layouts import MIN_SCORE, Candidates, Layout
from nndriver.server.frontends.frigate.messages import ROWS

_MAX_OVERLAP = 0.4  # Intersection over union, as Frigate's own detectors.
_MAX_SCORE = 1.05  # A quantized score may pass 1 by a step.


def detections(
    layout: Layout, outputs: Sequence[Array], infos: Sequence[TensorInfo], height: int, width: int
) -> Array:
    """The best come first, and unused rows are zero."""
    with np.errstate(all="ignore"):  # Boxes that are not finite are dropped.
        real = [_dequantized(array, info) for array, info in zip(outputs, infos, strict=True)]
        found = layout(real, height, width)
        best = _best(found)
    classes, scores = found.classes[best], found.scores[best]
    require(
        ((classes >= 0) & (classes < 2**24) & (classes == np.rint(classes))).all()
        and (scores <= _MAX_SCORE).all(),
        "the model's outputs are not classes and scores: check model_type in Frigate's config",
    )
    rows = np.zeros((ROWS, 6), np.float32)
    boxes = found.boxes[best][:, [1, 0, 3, 2]]
    rows[: len(best)] = np.column_stack([classes, scores.clip(0, 1), boxes.clip(0, 1)])
    return rows


def _dequantized(array: Array, info: TensorInfo) -> Array:
    require(array.dtype.kind in "fiu", f"a detector's outputs are numbers, not {array.dtype}")
    real = array.astype(np.float32, copy=False)
    if array.dtype.kind == "f" or not info.scale:
        return real
    return (real - info.zero_point) * np.float32(info.scale)


def _best(found: Candidates) -> Array:
    """Their positions, by greedy non-maximum suppression across all classes."""
    boxes = found.boxes
    left = np.flatnonzero((found.scores >= MIN_SCORE) & np.isfinite(boxes).all(axis=1))
    left = left[np.argsort(-found.scores[left], kind="stable")]
    if not found.may_overlap:
        return left[:ROWS]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    kept: list[int] = []
    while len(left) and len(kept) < ROWS:
        best, left = left[0], left[1:]
        kept.append(best)
        starts = np.maximum(boxes[left, :2], boxes[best, :2])
        ends = np.minimum(boxes[left, 2:], boxes[best, 2:])
        shared = (ends - starts).clip(min=0).prod(axis=1)
        left = left[shared <= _MAX_OVERLAP * (areas[left] + areas[best] - shared)]
    return np.array(kept, np.intp)
