"""The boxes that a detector proposes, and the choice among them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nndriver.errors import require
from nndriver.model.types import Array

_MAX_OVERLAP = 0.4  # Intersection over union, as Frigate's own detectors.
_MAX_SCORE = 1.05  # A quantized score may pass 1 by a step.


class Candidates(NamedTuple):
    boxes: Array
    """Rows of xmin, ymin, xmax, ymax, as fractions of the frame."""
    scores: Array
    classes: Array
    may_overlap: bool
    """The model has not suppressed overlapping boxes itself."""
    keypoints: Array | None = None
    """For each box, rows of x and y."""


Layout = Callable[[Sequence[Array], int, int, float], Candidates]
"""Takes a model's outputs as real numbers, the frame's height and width, and a score below which
it may leave candidates out."""


def likely(table: Array, min_score: float) -> tuple[Array, Array, Array]:
    """The rows that have a class with a high enough score, and that score and class for each."""
    best = table.max(axis=1)
    require(not np.isnan(best).any(), "the model's scores are not numbers")
    rows = np.flatnonzero(best >= min_score)
    return rows, best[rows], table[rows].argmax(axis=1)


def corners(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union."""
    starts, ends = np.maximum(others[:, :2], box[:2]), np.minimum(others[:, 2:], box[2:])
    shared = (ends - starts).clip(min=0).prod(axis=1)
    areas = (others[:, 2:] - others[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod()
    return np.asarray(shared / np.maximum(areas - shared, 1e-30))


def best_boxes(found: Candidates, min_score: float, most: int, *, by_class: bool) -> Candidates:
    """Best first, by greedy non-maximum suppression. Boxes that are not finite are dropped."""
    left = np.flatnonzero((found.scores >= min_score) & np.isfinite(found.boxes).all(axis=1))
    left = left[np.argsort(-found.scores[left], kind="stable")]
    kept: list[int] = [] if found.may_overlap else left[:most].tolist()
    while found.may_overlap and len(left) and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        is_apart = overlaps(found.boxes[best], found.boxes[left]) <= _MAX_OVERLAP
        left = left[is_apart | (by_class & (found.classes[left] != found.classes[best]))]
    keypoints = None if found.keypoints is None else found.keypoints[kept]
    return Candidates(found.boxes[kept], found.scores[kept], found.classes[kept], False, keypoints)


def is_plausible(found: Candidates) -> bool:
    """Outputs that are read in the wrong layout seldom give whole classes and scores up to 1."""
    classes = found.classes
    are_classes = ((classes >= 0) & (classes < 2**24) & (classes == np.rint(classes))).all()
    return bool(are_classes and (found.scores <= _MAX_SCORE).all())
