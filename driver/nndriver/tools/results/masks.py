"""Outputs that have a value for each pixel: a segmentation, or an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image

from nndriver.decoding.values import sigmoid
from nndriver.errors import invalid, require
from nndriver.formats.labels import Labels, class_count
from nndriver.model.types import Array
from nndriver.tools.inputs.pixels import View, image_of
from nndriver.tools.inputs.samples import Sample
from nndriver.tools.results.canvas import Canvas, colour_of
from nndriver.tools.results.result import (
    Reading,
    Result,
    Table,
    is_within,
    name_of,
    plain,
    view_of,
)

_OPACITY = 140
_MOST_CLASSES = 2**16
_SAME_SHAPE = 0.15  # How far the proportions of a map may be from those of the frame.
_IN_SUMMARY = 4


def pixel_map(array: Array, view: View) -> Array | None:
    """As [height, width, channels], if it has the proportions of the model's frame."""
    if array.ndim not in (3, 4) or len(array) != 1 or not array.size:
        return None
    layouts = [array[0, ..., None]] if array.ndim == 3 else [array[0], array[0].transpose(1, 2, 0)]
    for each in layouts:
        across, down = each.shape[1] / view.frame[0], each.shape[0] / view.frame[1]
        if min(each.shape[:2]) > 1 and abs(across / down - 1) <= _SAME_SHAPE:
            return each
    return None


def _first_map(outputs: Sequence[Array], view: View) -> tuple[int, Array]:
    for position, output in enumerate(outputs):
        if (found := pixel_map(output, view)) is not None:
            return position, found
    raise invalid("no output has a value for each pixel")


@dataclass(frozen=True)
class Mask(Result):
    classes: Array
    """It covers the photo, at about the model's resolution. Class 0 is the background."""
    labels: Labels

    @cached_property
    def _shares(self) -> list[tuple[int, str, float]]:
        counts = np.bincount(self.classes.ravel())
        order = sorted(np.flatnonzero(counts).tolist(), key=lambda index: -counts[index])
        return [(i, self.labels.get(i, ""), float(counts[i] / self.classes.size)) for i in order]

    def fields(self) -> dict[str, Any]:
        flat, (height, width) = self.classes.ravel(), self.classes.shape
        starts = np.flatnonzero(np.diff(flat, prepend=-1))
        runs = np.column_stack([flat[starts], np.diff(starts, append=flat.size)]).tolist()
        return {
            "segments": [{"index": i, "label": x, "share": s} for i, x, s in self._shares],
            "mask": {"width": width, "height": height, "runs": runs},
        }

    def cells(self) -> dict[str, object]:
        index, label, share = next((each for each in self._shares if each[0]), self._shares[0])
        shares = "; ".join(f"{name_of(i, x)}: {s:.4f}" for i, x, s in self._shares)
        return {"class": index, "label": label, "share": round(share, 6), "segments": shares}

    def summary(self) -> str:
        return "; ".join(f"{name_of(i, x)}: {s:.1%}" for i, x, s in self._shares[:_IN_SUMMARY])

    def table(self) -> Table:
        return ("class", "label", "of the photo"), [(i, x, f"{s:.1%}") for i, x, s in self._shares]

    def draw(self, canvas: Canvas) -> Image.Image:
        found = [each for each in self._shares if each[0]]
        palette = np.zeros((self.classes.max() + 1, 4), np.uint8)
        for index, _, _ in found:
            palette[index] = *colour_of(index), _OPACITY
        tint = Image.fromarray(palette[self.classes])
        tint = tint.resize(canvas.image.size, Image.Resampling.BILINEAR)
        canvas.image.paste(tint, mask=tint)
        canvas.legend([(f"{canvas.name(i, x)}: {s:.1%}", colour_of(i)) for i, x, s in found])
        return canvas.image

    def agreement(self, other: Self) -> dict[str, float]:
        theirs = Image.fromarray(other.classes)
        theirs = theirs.resize(self.classes.shape[::-1], Image.Resampling.NEAREST)
        return {"same_pixels": float(np.mean(self.classes == np.asarray(theirs)))}


def read_mask(outputs: Sequence[Array], sample: Sample, reading: Reading) -> Mask:
    view = view_of(sample)
    position, values = _first_map(outputs, view)
    if values.shape[2] > 1:
        classes, labels = values.argmax(axis=2), reading.labels(values.shape[2])
    elif values.dtype.kind != "f":
        classes, labels = values[..., 0], reading.labels()
        require(0 <= classes.min() <= classes.max() < _MOST_CLASSES, "its values are not classes")
    else:
        is_probability = reading.are_probabilities(position, values) or is_within(values, 0, 1)
        classes = (values if is_probability else sigmoid(values))[..., 0] >= reading.min_score
        given = reading.labels(2) or reading.labels(1)
        labels = given if class_count(given) == 2 else {0: "background", 1: given.get(0, "object")}
    return Mask(_over_photo(classes.astype(np.int32), view), labels)


def _over_photo(classes: Array, view: View) -> Array:
    """Without the padding, and with background where the photo was cropped."""
    start, end = np.reshape(view.region, (2, 2))
    density = classes.shape[::-1] / (end - start)
    sides = np.concatenate([-start * density, (view.size - start) * density])
    width, height = np.rint(view.size * density).astype(int).clip(1).tolist()
    image = Image.fromarray(classes).transform((width, height), Image.Transform.EXTENT, [*sides])
    return np.asarray(image)


@dataclass(frozen=True)
class OutputImage(Result):
    """Such as a depth map, or an enlarged photo."""

    values: Array
    span: tuple[float, float]
    """What is drawn as black, and as white."""

    def fields(self) -> dict[str, Any]:
        return {"image": self.cells()}

    def cells(self) -> dict[str, object]:
        low, mean, high = plain(
            np.array([self.values.min(), self.values.mean(), self.values.max()])
        )
        height, width, _ = self.values.shape
        return {"width": width, "height": height, "min": low, "mean": mean, "max": high}

    def summary(self) -> str:
        (height, width, _), (black, white) = self.values.shape, self.span
        return f"an image of {width}x{height}, where {black:.4g} is black and {white:.4g} white"

    def draw(self, canvas: Canvas) -> Image.Image:
        return image_of(self.values, self.span).convert("RGB")


def read_image(outputs: Sequence[Array], sample: Sample, reading: Reading) -> OutputImage:
    _, values = _first_map(outputs, view_of(sample))
    require(values.shape[2] in (1, 3), f"an image has 1 or 3 channels, not {values.shape[2]}")
    low, high = (float(each) for each in np.percentile(np.nan_to_num(values), (1, 99)))
    usual = [(0, 1), (-1, 1), (0, 255)] if values.shape[2] == 3 else []
    fitting = (span for span in usual if is_within(np.array([low, high]), *span))
    return OutputImage(values, next(fitting, (low, high)))
