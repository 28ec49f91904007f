"""Turns a photo into a model's input, and places results back on the photo."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from nndriver.decoding.values import dequantized, quantized
from nndriver.errors import invalid, require
from nndriver.formats.metadata import Metadata
from nndriver.interface import TensorInfo
from nndriver.model.types import UNKNOWN, Array, Shape, shape_text
from nndriver.tools.inputs.preprocessing import Preprocessing, Resize, Scaling
from nndriver.tools.media.images import Photo, converted

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ASSUMED = Scaling((0.0,), (1.0,), "assumed: the model does not say, so check --pixel-range")
_VERBS = {Resize.STRETCH: "stretched", Resize.PAD: "padded", Resize.CROP: "cropped"}
# With twice the pixels that the model needs, a JPEG's own scaling changes the input very little.
_OVERSAMPLING, _LEAST_DECODED_SIDE = 2, 448


@dataclass(frozen=True)
class View:
    """Where the model's frame lies on a photo."""

    size: tuple[int, int]
    frame: tuple[int, int]
    """Both are a width and a height."""
    region: tuple[float, float, float, float]
    """The frame's left, top, right and bottom in the photo's pixels. Padding lies outside it."""
    photo: Callable[[], Image.Image]

    def placed(self, points: Array) -> Array:
        """From fractions of the frame to the photo's pixels. The last axis is x and y."""
        start, end = np.reshape(self.region, (2, 2))
        return np.asarray(start + points * (end - start))


class Axes(NamedTuple):
    height: int
    width: int
    channels: int
    is_channels_first: bool


def image_axes(shape: Shape | None) -> Axes | None:
    match shape:
        case (_, height, width, channels) if channels in _MODES:
            return Axes(height, width, channels, False)
        case (_, channels, height, width) if channels in _MODES:
            return Axes(height, width, channels, True)
        case (height, width, 3) if height not in (1, UNKNOWN):
            return None  # It has no batch, and is not grey.
        case (_, height, width) if 1 not in (height, width):
            return Axes(height, width, 1, False)
    return None


class PixelEncoder:
    def __init__(self, info: TensorInfo, choices: Preprocessing, metadata: Metadata) -> None:
        axes = image_axes(info.shape)
        if axes is None:
            raise invalid(
                "an image fits [batch, height, width, 1, 3 or 4], the same with channels first, "
                f"or [batch, height, width], not {shape_text(info.shape)}"
            )
        self._axes, self._resize, self._rank = axes, choices.resize, len(info.shape or ())
        scaling = choices.scaling or stated_scaling(metadata)
        self._table, values = _pixel_table(info, axes.channels, scaling)
        self._is_plain = info.dtype == np.uint8 and (self._table == np.arange(256)).all()
        is_fixed = UNKNOWN not in (axes.height, axes.width)
        side = max(_OVERSAMPLING * max(axes.height, axes.width), _LEAST_DECODED_SIDE)
        self.least_side = side if is_fixed else None
        size = (
            f"{_VERBS[self._resize]} to {axes.width}x{axes.height}" if is_fixed else "at its size"
        )
        colours = "grey" if axes.channels == 1 else _MODES[axes.channels]
        self.description = f"turned upright, {colours}, {size}, {values}"

    def encode(self, photo: Photo) -> tuple[Array, View]:
        """One row of the input."""
        axes = self._axes
        width = photo.size[0] if axes.width == UNKNOWN else axes.width
        height = photo.size[1] if axes.height == UNKNOWN else axes.height
        image, part = self._fitted(converted(photo.image, _MODES[axes.channels]), width, height)
        left, top, right, bottom = (part * (*photo.size, *photo.size)).tolist()
        values = np.asarray(image).reshape(1, height, width, -1)
        if len(self._table) > 1:
            values = np.stack([row.take(values[..., at]) for at, row in enumerate(self._table)], -1)
        elif not self._is_plain:
            values = self._table[0].take(values)
        if axes.is_channels_first:
            values = np.ascontiguousarray(values.transpose(0, 3, 1, 2))
        view = View(photo.size, (width, height), (left, top, right, bottom), photo.whole)
        return values if self._rank == 4 else values[..., 0], view

    def _fitted(self, image: Image.Image, width: int, height: int) -> tuple[Image.Image, Array]:
        """Also gives the frame's sides, as fractions of the image."""
        frame, size, smooth = np.array([width, height]), image.size, Image.Resampling.BILINEAR
        if self._resize is Resize.STRETCH:
            return image.resize((width, height), smooth), np.array([0, 0, 1, 1])
        if self._resize is Resize.CROP:
            margin = ((1 - frame / size / (frame / size).max()) / 2).clip(0)
            part = np.concatenate([margin, 1 - margin])
            return image.resize((width, height), smooth, tuple(part * np.tile(size, 2))), part
        inner = np.rint(np.multiply(size, (frame / size).min())).astype(int).clip(1)
        corner, padded = (frame - inner) // 2, Image.new(image.mode, (width, height))
        padded.paste(image.resize(tuple(inner.tolist()), smooth), tuple(corner.tolist()))
        return padded, np.concatenate([-corner / inner, (frame - corner) / inner])


def stated_scaling(metadata: Metadata) -> Scaling | None:
    stated = metadata.normalization
    return Scaling.normalizing(*stated, "from the model's metadata") if stated else None


def quantized_range(info: TensorInfo) -> tuple[float, float]:
    """The real numbers that its lowest and its highest value stand for."""
    bounds = np.iinfo(info.dtype)
    low, high = dequantized(np.array([bounds.min, bounds.max]), info, np.float64).tolist()
    return low, high


def _pixel_table(info: TensorInfo, channels: int, scaling: Scaling | None) -> tuple[Array, str]:
    """The value of each of the 256 levels, for all channels or for each, and that in words."""
    if info.dtype.name not in ("uint8", "int8"):
        require(
            info.dtype.kind == "f" or info.scale, f"an image cannot feed an input of {info.dtype}"
        )
        scaling = scaling or _ASSUMED
        return quantized(_levels(scaling, channels), info), str(scaling)
    plain = np.asarray(np.arange(256)[None] + np.iinfo(info.dtype).min, info.dtype)
    words = "pixels as they are" if info.dtype == np.uint8 else "pixels less 128"
    if scaling is None or not info.scale:
        return plain, words
    # Most 8-bit models are quantized so that scaled pixels become the pixels again.
    real, (low, high) = _levels(scaling, channels), quantized_range(info)
    table, slack = quantized(real, info), (high - low) / 8
    if np.abs(table.astype(int) - plain).max() <= 2:
        return plain, f"{words}, which means {scaling}"
    if abs(real.min() - low) > slack or abs(real.max() - high) > slack:
        return plain, f"{words}: the input spans {low:.4g} to {high:.4g}, which rules out {scaling}"
    return table, f"{scaling} and quantized"


def _levels(scaling: Scaling, channels: int) -> Array:
    count = len({*zip(scaling.low, scaling.high, strict=True)}) > 1 and len(scaling.low)
    require(count in (0, channels), f"the input has {channels} channel(s), but there are {scaling}")
    low, high = (np.array(each[: count or 1])[:, None] for each in (scaling.low, scaling.high))
    return np.asarray(low + np.arange(256) / 255 * (high - low))


def view_of_array(array: Array) -> View | None:
    """For an input that came as numbers, if it has the shape of one image."""
    axes = image_axes(array.shape)
    if not (axes and array.ndim == 4 and len(array) == 1 and array.size):
        return None
    pixels = array[0].transpose(1, 2, 0) if axes.is_channels_first else array[0]
    size = axes.width, axes.height
    return View(size, size, (0, 0, *size), lambda: image_of(pixels))


def image_of(values: Array, span: tuple[float, float] | None = None) -> Image.Image:
    """From [height, width, channels]. `span` is black and white, by default the extremes."""
    real = np.nan_to_num(values.astype(np.float64))
    low, high = span or (real.min(), real.max())
    pixels = np.rint((real - low) / ((high - low) or 1) * 255).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
