"""Draws on a photo, with lines and text in proportion to its size."""

import colorsys
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from nndriver.errors import located, printable
from nndriver.tools.media.access import reading
from nndriver.tools.media.images import converted

Colour = tuple[int, int, int]

_GOLDEN_RATIO = 0.618034  # Steps of it around the colour wheel stay far apart.
_LONGEST_TEXT = 60


def colour_of(index: int) -> Colour:
    """Light enough for black text."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + index * _GOLDEN_RATIO) % 1, 0.7, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


def load_font(path: Path | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    with located(str(path)), reading():
        return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


class Canvas:
    def __init__(self, photo: Image.Image, font: Path | None = None) -> None:
        self.image = converted(photo, "RGB").copy()
        self._draw, self._has_own_font = ImageDraw.Draw(self.image), font is not None
        side = max(self.image.size)
        self._stroke, self._text_size = max(round(side / 200), 1), max(round(side / 40), 10)
        self._font = load_font(font, self._text_size)
        self._line_height = round(self._text_size * 1.35)

    def name(self, index: int, label: str) -> str:
        """A class's label, or its number if the built-in font, which is ASCII, cannot show it."""
        if label and not (self._has_own_font or label.isascii()):
            letters = unicodedata.normalize("NFKD", label)
            label = "".join(each for each in letters if not unicodedata.combining(each))
            if not label.isascii():
                warnings.warn("some labels are drawn as numbers: they need a --font", stacklevel=1)
                label = ""
        return label[:_LONGEST_TEXT] or f"class {index}"

    def box(self, sides: Sequence[float], caption: str, colour: Colour) -> None:
        (left, right), (top, bottom) = sorted(sides[::2]), sorted(sides[1::2])
        self._draw.rectangle((left, top, right, bottom), outline=colour, width=self._stroke)
        self._caption(left, top - self._line_height, caption, colour)

    def points(self, points: Sequence[Sequence[float]], colour: Colour) -> None:
        radius = self._stroke * (0.55 if len(points) > 100 else 1.3)
        for x, y in points:
            self._draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour)

    def line(self, points: Iterable[Sequence[float]], colour: Colour) -> None:
        self._draw.line([(x, y) for x, y in points], colour, self._stroke)

    def legend(self, lines: Sequence[tuple[str, Colour | None]]) -> None:
        for at, (text, colour) in enumerate(lines[: self.image.height // self._line_height]):
            self._caption(0, at * self._line_height, text, colour or (255, 255, 255))

    def _caption(self, left: float, top: float, text: str, colour: Colour) -> None:
        text, margin = printable(text), self._text_size / 4
        width = self._draw.textlength(text, self._font) + 2 * margin
        left, top = max(min(left, self.image.width - width), 0), max(top, 0)
        self._draw.rectangle((left, top, left + width, top + self._line_height), colour)
        self._draw.text(
            (left + margin, top + self._line_height / 2), text, "black", self._font, "lm"
        )
