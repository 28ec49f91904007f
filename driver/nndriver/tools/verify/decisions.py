"""What an application would decide from a model's outputs: the top class, and the detections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nndriver.model.types import Array

STRONG_SCORE = 0.5
"""Weaker detections swap places between correct implementations."""
_SAME_BOX_OVERLAP = 0.5


class Detection(NamedTuple):
    label: float
    score: float
    box: Array
    """ymin, xmin, ymax, xmax."""


def top_class_changes(actual: Array, expected: Array) -> list[str]:
    """For an output that is one vector of scores for each row of a batch."""
    shape = expected.shape
    if actual.shape != shape or not shape or not expected.size or set(shape[1:-1]) - {1}:
        return []
    ours, theirs = (each.reshape(-1, shape[-1]).argmax(1) for each in (actual, expected))
    changed = np.flatnonzero(ours != theirs)
    if not changed.size:
        return []
    row = changed[0]
    where = f", in row {row} ({changed.size} of {ours.size} rows change)" if ours.size > 1 else ""
    return [f"the top class is {ours[row]}, and LiteRT's is {theirs[row]}{where}"]


def detections(outputs: Sequence[Array]) -> list[Detection]:
    """From box selection's boxes, classes, scores and count."""
    boxes, labels, scores, count = outputs
    rows = zip(labels.ravel().tolist(), scores.ravel().tolist(), boxes.reshape(-1, 4), strict=False)
    return [Detection(*row) for position, row in enumerate(rows) if position < count.sum()]


def score_difference(ours: list[Detection], theirs: list[Detection]) -> float:
    """The most that the best score, or a strong detection's, moves. One that is lost moves to 0."""
    best = [max((each.score for each in side), default=0.0) for side in (ours, theirs)]
    moves = [
        abs(each.score - _score_among(others, each))
        for side, others in ((ours, theirs), (theirs, ours))
        for each in side
        if each.score >= STRONG_SCORE
    ]
    return float(np.max([abs(best[0] - best[1]), *moves]))


def detection_changes(ours: list[Detection], theirs: list[Detection]) -> list[str]:
    """The detections that are strong on one side only."""
    changes = []
    for side, others, here, there in (
        (ours, theirs, "here", "in LiteRT"),
        (theirs, ours, "in LiteRT", "here"),
    ):
        for each in side:
            if (other := _score_among(others, each)) < STRONG_SCORE <= each.score:
                box = ", ".join(f"{corner:.2f}" for corner in each.box)
                changes.append(
                    f"class {each.label:g} at ({box}) scores {each.score:.2f} {here}, and "
                    + (f"{other:.2f} {there}" if other else f"is not found {there}")
                )
    return changes


def _score_among(others: list[Detection], wanted: Detection) -> float:
    """The closest score of a detection with the same class and place, or 0 if there is none."""
    scores = [
        each.score
        for each in others
        if each.label == wanted.label and _is_same_box(each.box, wanted.box)
    ]
    return min(scores, key=lambda score: abs(score - wanted.score), default=0.0)


def _is_same_box(first: Array, second: Array) -> bool:
    sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    shared = np.prod(np.maximum(sides, 0))
    union = sum(np.prod(box[2:] - box[:2]) for box in (first, second)) - shared
    return bool(shared >= _SAME_BOX_OVERLAP * union)
