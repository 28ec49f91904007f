"""Where a resized image samples its source, along one axis, in LiteRT's arithmetic."""

from dataclasses import dataclass

import numpy as np

from nndriver.graph.ir import Node
from nndriver.model.types import Array
from nndriver.operators.attributes import Resize

WEIGHT_BITS = 16
_SIGNED_POSITION_BITS = 10


@dataclass(frozen=True)
class Neighbours:
    """For each output position, the two source positions around it."""

    lower: Array
    upper: Array
    weight: Array
    """The upper neighbour's weight: float32, or WEIGHT_BITS of fraction if it is quantized."""


def _ratio(source: int, target: int, options: Resize) -> tuple[int, int]:
    return (source - 1, target - 1) if options.align_corners and target > 1 else (source, target)


def _centres(source: int, target: int, options: Resize) -> Array:
    dividend, divisor = _ratio(source, target, options)
    positions = np.arange(target, dtype=np.float32) + np.float32(0.5 * options.half_pixel_centers)
    return positions * (np.float32(dividend) / np.float32(divisor))


def nearest_positions(source: int, target: int, options: Resize) -> Array:
    centres = _centres(source, target, options).astype(np.float64)
    return np.asarray(np.minimum(np.floor(centres + 0.5 * options.align_corners), source - 1))


def bilinear_neighbours(node: Node, axis: int) -> Neighbours:
    image, options = node.inputs[0], node.attributes_as(Resize)
    source, target = image.shape[axis], node.output.shape[axis]
    if image.dtype.kind == "i":  # LiteRT steps through signed images in coarse fixed point.
        dividend, divisor = _ratio(source, target, options)
        one = 1 << _SIGNED_POSITION_BITS
        step = (one * dividend + divisor // 2) // divisor
        start = step // 2 - one // 2 if options.half_pixel_centers else 0
        positions = (start + step * np.arange(target)) / one
    else:
        positions = _centres(source, target, options) - np.float32(0.5 * options.half_pixel_centers)
    positions = np.clip(positions, 0, source - 1)
    lower, upper = np.floor(positions), np.ceil(positions)
    weight = (positions - lower).astype(np.float32)
    if not image.is_float:
        weight = np.rint(weight * 2**WEIGHT_BITS).astype(np.int32)
    return Neighbours(lower.astype(np.int32), upper.astype(np.int32), weight)
