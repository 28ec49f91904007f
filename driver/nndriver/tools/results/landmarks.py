"""Points of a face, a hand or a body."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from nndriver.decoding.values import sigmoid
from nndriver.errors import invalid
from nndriver.model.types import Array
from nndriver.tools.inputs.pixels import View
from nndriver.tools.inputs.samples import Sample
from nndriver.tools.results.canvas import Canvas, colour_of
from nndriver.tools.results.classes import is_vector
from nndriver.tools.results.masks import pixel_map
from nndriver.tools.results.result import Reading, Result, plain, view_of

_LEAST_POINTS = 5
_MOST_NORMALIZED = 4.0  # Among points that are in pixels, one is far larger.
# Lines through the points, by their number: COCO's body, and the usual model of a hand.
_SKELETONS = {
    17: ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12)),
    21: ((4, 3, 2, 1, 0, 5, 9, 13, 17, 0), *(range(base, base + 4) for base in (5, 9, 13, 17))),
}


@dataclass(frozen=True)
class Landmarks(Result):
    points: Array
    """Rows of x and y, and perhaps a depth on the scale of x."""
    scores: Array | None
    presence: float | None
    """How sure the model is that the thing is there. It gives points either way."""
    min_score: float

    def fields(self) -> dict[str, Any]:
        points = [dict(zip("xyz", each, strict=False)) for each in plain(self.points, 2)]
        if self.scores is not None:
            points = [x | {"score": s} for x, s in zip(points, plain(self.scores, 6), strict=True)]
        return {"presence": self.presence, "landmarks": points}

    def cells(self) -> dict[str, object]:
        points = enumerate(self.fields()["landmarks"])
        columns = {f"{key}_{at}": value for at, each in points for key, value in each.items()}
        return {"presence": self.presence} | columns

    def summary(self) -> str:
        text = f"{len(self.points)} landmarks"
        if self.presence is None:
            return text
        doubt = ": nothing there, or too small" * (self.presence < self.min_score)
        return f"{text}, presence {self.presence:.2f}{doubt}"

    def draw(self, canvas: Canvas) -> Image.Image:
        places = self.points[:, :2].clip(-(2**15), 2**15)
        is_shown = np.isfinite(places).all(axis=1)
        if self.scores is not None:
            is_shown &= self.scores >= self.min_score
        for chain in _SKELETONS.get(len(places), ()):
            for pair in map(list, zip(chain, chain[1:], strict=False)):  # noqa: RUF007
                if is_shown[pair].all():
                    canvas.line(places[pair].tolist(), (255, 255, 255))
        canvas.points(places[is_shown].tolist(), colour_of(0))
        return super().draw(canvas)

    def agreement(self, other: Self) -> dict[str, float]:
        if len(self.points) != len(other.points):
            return {}
        gaps = np.linalg.norm(self.points[:, :2] - other.points[:, :2], axis=1)
        return {"landmark_distance_pixels": float(gaps.mean())}


def scored_points(outputs: Sequence[Array], view: View) -> Array | None:
    """Rows of y, x and a score, as MoveNet gives them, or from PoseNet's heatmaps and offsets."""
    first = outputs[0]
    if len(outputs) == 1 and first.ndim == 4 and (*first.shape[:2], first.shape[3]) == (1, 1, 3):
        return first[0, 0] if first.shape[2] >= _LEAST_POINTS else None
    heat, offsets = [*(pixel_map(each, view) for each in outputs[:2]), None][:2]
    if heat is None or offsets is None or offsets.shape != (*heat.shape[:2], 2 * heat.shape[2]):
        return None
    count = heat.shape[2]
    if count < _LEAST_POINTS:
        return None
    each = np.arange(count)
    rows, columns = np.unravel_index(heat.reshape(-1, count).argmax(axis=0), heat.shape[:2])
    y = rows / (heat.shape[0] - 1) + offsets[rows, columns, each] / view.frame[1]
    x = columns / (heat.shape[1] - 1) + offsets[rows, columns, each + count] / view.frame[0]
    return np.column_stack([y, x, sigmoid(heat[rows, columns, each])])


def listed_points(outputs: Sequence[Array], view: View) -> Array | None:
    """Rows of x, y and perhaps z from the first long vector, as fractions of the frame."""
    vectors = [x.ravel() for x in outputs if is_vector(x) and x.size >= 2 * _LEAST_POINTS]
    if not vectors:
        return None
    size = len(vectors[0])
    # A second vector with 3 values for each 5 has the same points in metres, with no visibility.
    has_five = any(5 * len(each) == 3 * size for each in vectors)
    width = 5 if has_five else next((each for each in (3, 2) if size % each == 0), None)
    if width is None:
        return None
    points = vectors[0].reshape(-1, width)[:, :3]
    if np.abs(points[:, :2]).max() <= _MOST_NORMALIZED:
        return points
    return np.asarray(points / (*view.frame, view.frame[0])[: points.shape[1]])


def read_landmarks(outputs: Sequence[Array], sample: Sample, reading: Reading) -> Landmarks:
    view = view_of(sample)
    if (table := scored_points(outputs, view)) is not None:
        return Landmarks(view.placed(table[:, 1::-1]), table[:, 2], None, reading.min_score)
    if (points := listed_points(outputs, view)) is None:
        raise invalid("no output is a list of points with two or three coordinates")
    depths = points[:, 2:] * (view.region[2] - view.region[0])
    presence = None
    if (at := next((at for at, each in enumerate(outputs) if each.size == 1), None)) is not None:
        flag = outputs[at] if reading.are_probabilities(at, outputs[at]) else sigmoid(outputs[at])
        presence = plain(flag.ravel(), 6)[0]
    placed = np.hstack([view.placed(points[:, :2]), depths])
    return Landmarks(placed, None, presence, reading.min_score)
