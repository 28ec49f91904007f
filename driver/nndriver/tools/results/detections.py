"""The boxes of a detector."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from nndriver.decoding import detectors
from nndriver.decoding.anchors import anchored, grid_anchors, listed_anchors, offsets_and_scores
from nndriver.decoding.boxes import Layout, best_boxes, is_plausible, overlaps
from nndriver.errors import invalid, located, require
from nndriver.formats.labels import Labels
from nndriver.formats.metadata import Anchors
from nndriver.model.types import Array
from nndriver.tools.inputs.samples import Sample, read_array
from nndriver.tools.media.access import reading as reading_file
from nndriver.tools.results.canvas import Canvas, colour_of
from nndriver.tools.results.kind import Kind
from nndriver.tools.results.result import Reading, Result, Table, name_of, plain, view_of

LAYOUTS: dict[Kind, Layout] = {
    Kind.SSD: detectors.ssd,
    Kind.YOLO: detectors.yolo,
    Kind.YOLOX: detectors.yolox,
    Kind.YOLONAS: detectors.yolonas,
}
_MOST_BOXES = 300
_SAME_OBJECT = 0.5  # Intersection over union, as in PASCAL VOC.
_NO_OBJECT = ("???", "background", "__background__")


@dataclass(frozen=True)
class Detections(Result):
    boxes: Array
    """Rows of left, top, right and bottom."""
    scores: Array
    classes: Array
    keypoints: Array
    labels: Labels
    min_score: float

    def _each(self) -> list[tuple[int, str, float, list[float]]]:
        labels = [self.labels.get(each, "") for each in self.classes.tolist()]
        columns = self.classes.tolist(), labels, plain(self.scores, 6), plain(self.boxes, 1)
        return [*zip(*columns, strict=True)]

    def fields(self) -> dict[str, Any]:
        found = [{"index": i, "label": x, "score": s, "box": box} for i, x, s, box in self._each()]
        for each, points in zip(found, plain(self.keypoints, 1), strict=True):
            each |= {"keypoints": points} if points else {}
        return {"detections": found}

    def cells(self) -> dict[str, object]:
        index, label, score, box = next(iter(self._each()), (None, None, None, [None] * 4))
        best = {"count": len(self.scores), "class": index, "label": label, "score": score}
        sides = dict(zip(("left", "top", "right", "bottom"), box, strict=True))
        return best | sides | {"detections": json.dumps(self.fields()["detections"])}

    def summary(self) -> str:
        found = (f"{name_of(index, label)}: {score:.2f}" for index, label, score, _ in self._each())
        return "; ".join(found) or f"nothing scores {self.min_score:g} or more (see --threshold)"

    def table(self) -> Table | None:
        rows: list[Sequence[object]] = [
            (index, label, f"{score:.3f}", *map(round, box))
            for index, label, score, box in self._each()
        ]
        headings = "class", "label", "score", "left", "top", "right", "bottom"
        return (headings, rows) if rows else None

    def draw(self, canvas: Canvas) -> Image.Image:
        pairs = [*zip(self._each(), self.keypoints, strict=True)]
        for (index, label, score, box), points in reversed(pairs):  # The best goes on top.
            canvas.box(box, f"{canvas.name(index, label)}: {score:.2f}", colour_of(index))
            canvas.points(points[np.isfinite(points).all(axis=1)].tolist(), colour_of(index))
        return canvas.image

    def agreement(self, other: Self) -> dict[str, float]:
        is_free = np.ones(len(other.boxes), bool)
        for box, index in zip(self.boxes, self.classes, strict=True):
            shared = overlaps(box, other.boxes) * (is_free & (other.classes == index))
            if shared.max(initial=0) >= _SAME_OBJECT:
                is_free[shared.argmax()] = False
        count = len(self.boxes) + len(other.boxes)
        return {"same_boxes": 2 * int((~is_free).sum()) / count if count else 1.0}


def read_anchors(path: Path) -> Array:
    with located(str(path)):
        if path.suffix.lower() == ".npy":
            boxes = read_array(path)
        else:
            with reading_file():
                boxes = np.loadtxt(path, delimiter=",", ndmin=2, encoding="utf-8-sig")
        is_table = boxes.ndim == 2 and boxes.shape[1] == 4 and boxes.dtype.kind == "f"
        require(is_table, "anchors are rows of four floats: centre x and y, width and height")
    return boxes


def _anchors(outputs: Sequence[Array], height: int, width: int, reading: Reading) -> Anchors:
    if reading.anchors is None and reading.metadata.anchors:
        return reading.metadata.anchors
    if (pair := offsets_and_scores(outputs)) is None:
        raise invalid("it needs two outputs: boxes [1, N, 4] and scores [1, N, classes]")
    (offsets, scores), boxes = pair, reading.anchors
    if boxes is None and offsets.shape[1] > 4:
        boxes = grid_anchors(len(offsets), height, width)
    if boxes is None:
        raise invalid("the model does not say where its anchors are: give them with --anchors")
    position = int(outputs[1].shape[1:] == scores.shape)
    return listed_anchors(boxes, height, width, not reading.are_probabilities(position, scores))


def read_detections(
    kind: Kind, outputs: Sequence[Array], sample: Sample, reading: Reading
) -> Detections:
    view, labels = view_of(sample), reading.labels()
    width, height = view.frame
    layout = LAYOUTS.get(kind) or partial(anchored, _anchors(outputs, height, width, reading))
    found = layout(outputs, height, width, reading.min_score)
    has_background = labels.get(0, "").lower() in _NO_OBJECT
    if has_background and kind is Kind.SSD:  # The model's last operation leaves that class out.
        labels = {index - 1: label for index, label in labels.items()}
    elif has_background and kind is Kind.ANCHORS:
        found = found._replace(scores=np.where(found.classes == 0, -1, found.scores))
    best = best_boxes(found, reading.min_score, _MOST_BOXES, by_class=True)
    require(is_plausible(best), "the outputs are not classes and scores")
    boxes = view.placed(best.boxes.reshape(-1, 2, 2)).clip(0, view.size).reshape(-1, 4)
    points = np.zeros((len(boxes), 0, 2)) if best.keypoints is None else best.keypoints
    classes = best.classes.astype(int)
    return Detections(boxes, best.scores, classes, view.placed(points), labels, reading.min_score)
