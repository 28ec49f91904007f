"""The scores of a classifier."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image

from nndriver.decoding.values import ranked
from nndriver.errors import require
from nndriver.formats.labels import Labels
from nndriver.model.types import Array
from nndriver.tools.inputs.samples import Sample
from nndriver.tools.results.canvas import Canvas
from nndriver.tools.results.result import Reading, Result, Table, is_within, name_of

_IN_SUMMARY = 3


@dataclass(frozen=True)
class Classes(Result):
    scores: Array
    labels: Labels
    top: int

    @cached_property
    def best(self) -> list[tuple[int, str, float]]:
        order = ranked(self.scores, self.top).tolist()
        return [(at, self.labels.get(at, ""), float(self.scores[at])) for at in order]

    def fields(self) -> dict[str, Any]:
        best = ((i, x, score if math.isfinite(score) else None) for i, x, score in self.best)
        return {"classes": [{"index": i, "label": x, "score": score} for i, x, score in best]}

    def cells(self) -> dict[str, object]:
        return {
            heading + (f"_{rank}" if rank > 1 else ""): value
            for rank, (index, label, score) in enumerate(self.best, 1)
            for heading, value in (("class", index), ("label", label), ("score", round(score, 6)))
        }

    def summary(self) -> str:
        if len(self.scores) == 1 and not self.labels:
            return f"score {self.scores[0]:.3g}"
        return "; ".join(f"{name_of(i, x)}: {s:.3g}" for i, x, s in self.best[:_IN_SUMMARY])

    def table(self) -> Table:
        return ("class", "label", "score"), [(i, x, f"{score:.4g}") for i, x, score in self.best]

    def draw(self, canvas: Canvas) -> Image.Image:
        canvas.legend([(f"{canvas.name(i, x)}: {score:.3g}", None) for i, x, score in self.best])
        return canvas.image

    def agreement(self, other: Self) -> dict[str, float]:
        if len(self.scores) != len(other.scores) or len(self.scores) == 1:
            return {}
        mine, theirs = ([index for index, _, _ in each.best] for each in (self, other))
        measures = {"same_top_class": float(mine[0] == theirs[0])}
        if 1 < self.top < len(self.scores):
            measures[f"shared_top_{self.top}"] = len({*mine} & {*theirs}) / self.top
        return measures


def is_vector(array: Array) -> bool:
    return bool(array.ndim and array.size and array.size == array.shape[-1])


def score_vectors(outputs: Sequence[Array], sample: Sample) -> dict[int, Array]:
    """By position. A model may score each moment of a sound, and those scores are averaged."""
    is_sound = sample.time is not None and sample.view is None
    return {
        position: each.reshape(-1, each.shape[-1]).mean(axis=0)
        for position, each in enumerate(outputs)
        if is_vector(each) or (is_sound and each.ndim == 2 and each.size)
    }


def read_classes(outputs: Sequence[Array], sample: Sample, reading: Reading) -> Classes:
    """Of the first output that has labels, or else of the first vector."""
    vectors = score_vectors(outputs, sample).values()
    require(vectors, "no output has one score for each class")
    scores = min(vectors, key=lambda each: (not reading.labels(len(each)), len(each) == 1))
    if len(scores) == 1 and reading.labels(2) and is_within(scores, 0, 1):
        scores = np.concatenate([1 - scores, scores])  # It is the probability of the second.
    return Classes(scores, reading.labels(len(scores)), reading.top)
