"""Draws digits with a shaky hand: the demo model's training data, and its inputs."""

import numpy as np
from PIL import Image, ImageDraw

from nndriver.model.types import Array

SIDE = 15
_OVERSAMPLING = 4

# One pen stroke for each digit, as x and y on a grid of 5 by 9.
_STROKES = (
    "20 01 04 07 28 47 44 41 20",
    "12 20 28",
    "02 10 30 42 34 08 48",
    "01 20 41 43 14 45 47 28 07",
    "38 30 05 45",
    "40 00 04 23 45 47 28 07",
    "30 12 05 07 28 47 45 24 05",
    "00 40 18",
    "24 02 10 30 42 24 06 18 38 46 24",
    "43 24 03 01 20 41 43 36 18",
)


def draw_digit(digit: int, random: np.random.Generator) -> Array:
    """A float32 image of [SIDE, SIDE, 1], white on black."""
    points = np.array([[int(x), int(y)] for x, y in map(tuple, _STROKES[digit].split())], float)
    points += random.normal(0, 0.22, points.shape) - (2, 4)
    warp = np.diag(random.uniform((0.09, 0.075), (0.14, 0.1))) + random.normal(0, 0.01, (2, 2))
    side = SIDE * _OVERSAMPLING
    placed = (points @ warp + random.normal(0.5, 0.035, 2)) * side
    canvas = Image.new("L", (side, side))
    width = int(random.integers(4, 8))
    ImageDraw.Draw(canvas).line(placed.ravel().tolist(), 255, width, joint="curve")
    return np.asarray(canvas.reduce(_OVERSAMPLING), np.float32)[..., None] / np.float32(255)
