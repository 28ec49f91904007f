"""What every kind of result can do, and what reading one depends on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image

from nndriver.errors import invalid
from nndriver.formats.labels import Labels, class_count
from nndriver.formats.metadata import Metadata
from nndriver.model.types import Array
from nndriver.tools.inputs.pixels import View
from nndriver.tools.inputs.samples import Sample
from nndriver.tools.results.canvas import Canvas
from nndriver.tools.results.kind import Kind

_USUAL_THRESHOLD = 0.5

Table = tuple[Sequence[str], list[Sequence[object]]]
"""Headings and rows."""


@dataclass(frozen=True)
class Reading:
    """The user's choices, and what the model's file says about its outputs."""

    kind: Kind | None = None
    top: int = 5
    threshold: float | None = None
    anchors: Array | None = None
    label_sets: Sequence[Labels] = ()
    metadata: Metadata = Metadata()  # noqa: RUF009 (it is frozen)
    squashed: Sequence[bool] | None = None
    """For each output, whether a sigmoid or a softmax makes it. None without the model's file."""

    @property
    def min_score(self) -> float:
        choices = self.threshold, self.metadata.min_score, _USUAL_THRESHOLD
        return next(each for each in choices if each is not None)

    def labels(self, count: int | None = None) -> Labels:
        """The first set of so many classes."""
        return self._labels_by_count.get(count, {})

    @cached_property
    def _labels_by_count(self) -> dict[int | None, Labels]:
        return {key: x for x in reversed(self.label_sets) for key in (None, class_count(x))}

    def are_probabilities(self, position: int, values: Array) -> bool:
        return is_within(values, 0, 1) if self.squashed is None else self.squashed[position]


class Result(ABC):
    """The meaning of one run's outputs. Places are in the pixels of the upright photo."""

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """For JSON."""

    @abstractmethod
    def cells(self) -> dict[str, object]:
        """For a line of CSV. The keys are the same for each run of a model."""

    @abstractmethod
    def summary(self) -> str:
        """One short line."""

    def table(self) -> Table | None:
        """More than the summary, for a run that is shown alone."""
        return None

    def draw(self, canvas: Canvas) -> Image.Image:
        canvas.legend([(self.summary(), None)])
        return canvas.image

    def agreement(self, other: Self) -> dict[str, float]:
        """Named measures of how alike two models' results are."""
        return {}


def is_within(values: Array, low: float, high: float) -> bool:
    """With room for a step of quantization."""
    slack = (high - low) / 100
    return bool(((values >= low - slack) & (values <= high + slack)).all())


def view_of(sample: Sample) -> View:
    if sample.view is None:
        raise invalid("such results lie on an image, and the input is not one")
    return sample.view


def name_of(index: int, label: str) -> str:
    return label or f"class {index}"


def plain(values: Array, digits: int | None = None) -> Any:
    """Nested lists for JSON, which has no NaN and no bytes."""
    if values.dtype.kind in "OS":
        return np.strings.decode(values.astype(np.bytes_), errors="replace").tolist()
    if values.dtype.kind == "c":
        return values.astype(str).tolist()
    if values.dtype.kind != "f":
        return values.tolist()
    real = values.astype(np.float64)
    real = real if digits is None else real.round(digits)
    return np.where(np.isfinite(real), real.astype(object), np.array(None)).tolist()
