"""Reads boxes, scores and classes from the outputs of each kind of detector."""

from collections.abc import Sequence

import numpy as np

from nndriver.decoding.boxes import Candidates, corners, likely
from nndriver.decoding.values import sigmoid
from nndriver.errors import DriverError, invalid, require
from nndriver.model.types import Array, shape_text

_STRIDES = (8, 16, 32)
ANCHORS_PER_CELL = 3
_DISTANCE_BINS = 16
END_TO_END_SHAPE = (300, 6)
_MOST_NORMALIZED = 4.0  # Among boxes that are in pixels and cover the frame, one is far larger.


def ssd(outputs: Sequence[Array], height: int, width: int, min_score: float) -> Candidates:
    """The outputs of TFLite_Detection_PostProcess, which TensorFlow 1 and 2 order differently."""
    expected = "boxes [1, N, 4], classes [1, N], scores [1, N] and a count"
    if len(outputs) != 4:
        raise _unexpected("SSD", expected, outputs)
    order = (0, 1, 2, 3) if outputs[0].ndim == 3 else (1, 3, 0, 2)
    boxes, classes, scores, count = (outputs[each] for each in order)
    rows = scores.size
    if (boxes.shape, classes.size, count.size) != ((1, rows, 4), rows, 1):
        raise _unexpected("SSD", expected, outputs)
    require(0 <= count.item() <= rows, f"the model counts {count.item()} boxes of {rows}")
    found = slice(int(count.item()))
    sides = boxes[0, found][:, [1, 0, 3, 2]]
    return Candidates(sides, scores.ravel()[found], classes.ravel()[found], may_overlap=False)


def yolo(outputs: Sequence[Array], height: int, width: int, min_score: float) -> Candidates:
    if len(outputs) > 1:
        return _yolo_heads(outputs, height, width, min_score)
    if not outputs or outputs[0].ndim != 3 or len(outputs[0]) != 1 or min(outputs[0].shape[1:]) < 5:
        raise _unexpected("YOLO", "one output of [1, 4 + classes, N]", outputs)
    table, cells = outputs[0][0], cell_count(height, width)
    anchors = ANCHORS_PER_CELL * cells
    # Small frames have fewer cells than a model has classes, so the longer axis may be either.
    if len(table) not in (cells, anchors) and (
        table.shape[1] in (cells, anchors) or len(table) < table.shape[1]
    ):
        table = table.T
    largest = np.abs(table[:, :4]).max()
    require(np.isfinite(largest), "the model's boxes are not finite")
    scale = np.array([1, 1] if largest <= _MOST_NORMALIZED else [width, height])
    if table.shape == END_TO_END_SHAPE and len(table) not in (cells, anchors):
        return Candidates(table[:, :4] / np.tile(scale, 2), table[:, 4], table[:, 5], False)
    has_objectness = len(table) == anchors and table.shape[1] > 5
    rows, scores, classes = likely(
        table[:, 4:5] * table[:, 5:] if has_objectness else table[:, 4:], min_score
    )
    boxes = corners(table[rows, :2] / scale, table[rows, 2:4] / scale)
    return Candidates(boxes, scores, classes, may_overlap=True)


def _yolo_heads(outputs: Sequence[Array], height: int, width: int, min_score: float) -> Candidates:
    """Logits of classes, and a distribution for each distance from a cell to a box's side."""
    cells = cell_count(height, width)
    # An output with one column holds each cell's best score, which is not needed.
    heads = [x[0] for x in outputs if x.ndim == 3 and x.shape[:2] == (1, cells) and x.shape[2] > 1]
    heads.sort(key=lambda head: head.shape[1] != 4 * _DISTANCE_BINS)
    if [head.shape[1] == 4 * _DISTANCE_BINS for head in heads] != [True, False]:
        expected = f"one output, or boxes [1, {cells}, 64] and logits [1, {cells}, classes]"
        raise _unexpected("YOLO", expected, outputs)
    rows, scores, classes = likely(sigmoid(heads[1]), min_score)
    logits = heads[0][rows].reshape(-1, 4, _DISTANCE_BINS)
    weights = np.exp(logits - logits.max(axis=2, keepdims=True))
    distances = weights @ np.arange(_DISTANCE_BINS) / weights.sum(axis=2)
    positions, sizes = (each[rows] for each in _cells(height, width))
    sides = np.tile(positions + 0.5, 2) + distances * [-1, -1, 1, 1]
    return Candidates(sides * np.tile(sizes, 2), scores, classes, may_overlap=True)


def yolox(outputs: Sequence[Array], height: int, width: int, min_score: float) -> Candidates:
    """For each cell: an offset, the logarithm of a size, objectness, and the classes' scores."""
    cells = cell_count(height, width)
    if [(x.shape[:-1], x.shape[-1:] > (5,)) for x in outputs] != [((1, cells), True)]:
        raise _unexpected("YOLOX", f"one output of [1, {cells}, 5 + classes]", outputs)
    table = outputs[0][0]
    rows, scores, classes = likely(table[:, 4:5] * table[:, 5:], min_score)
    positions, sizes = (each[rows] for each in _cells(height, width))
    boxes = corners((table[rows, :2] + positions) * sizes, np.exp(table[rows, 2:4]) * sizes)
    return Candidates(boxes, scores, classes, may_overlap=True)


def yolonas(outputs: Sequence[Array], height: int, width: int, min_score: float) -> Candidates:
    """Rows of an image's number, corners in pixels, score and class. Unused ones have class -1."""
    if [each.shape[1:] for each in outputs] != [(7,)]:
        raise _unexpected("YOLO-NAS", "one output of [N, 7]", outputs)
    table = outputs[0][outputs[0][:, 6] >= 0]
    boxes = table[:, 1:5] / [width, height, width, height]
    return Candidates(boxes, table[:, 5], table[:, 6], may_overlap=False)


def cell_count(height: int, width: int) -> int:
    """In all of YOLO's grids."""
    return sum((height // stride) * (width // stride) for stride in _STRIDES)


def _cells(height: int, width: int) -> tuple[Array, Array]:
    """For the cells of each of YOLO's grids: column and row, and size as a part of the frame."""
    grids = [
        np.indices((height // each, width // each)).reshape(2, -1)[::-1].T for each in _STRIDES
    ]
    strides = np.repeat(_STRIDES, [len(grid) for grid in grids])
    return np.concatenate(grids), strides[:, None] / [width, height]


def _unexpected(detector: str, expected: str, outputs: Sequence[Array]) -> DriverError:
    shapes = ", ".join(shape_text(each.shape) for each in outputs[:8])
    return invalid(f"{detector} needs {expected}, and the model gives {shapes}")
