"""Reads a photo as a viewer would show it."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from nndriver.errors import invalid, require
from nndriver.tools.media.access import reading

_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations.
_READ_BYTES = 2**24  # Each further read would wait for the interpreter's lock again.


@dataclass(frozen=True)
class Photo:
    """Upright, with 8 bits a channel."""

    image: Image.Image
    """It may be smaller than `size`."""
    size: tuple[int, int]
    whole: Callable[[], Image.Image]
    """Gives it at that size, to draw on."""

    @classmethod
    def of(cls, image: Image.Image) -> "Photo":
        return cls(image, image.size, lambda: image)


def read_photo(path: Path, least_side: int | None = None) -> Photo:
    """With `least_side`, a JPEG is decoded at a half, a quarter or an eighth if that is enough."""
    with reading():
        source = path if path.is_file() else io.BytesIO(path.read_bytes())  # A pipe is read once.
        image, size = _decode(source, least_side)
    if image.size == size:
        return Photo.of(image)
    return Photo(image, size, partial(_whole, source))


def _whole(source: Path | io.BytesIO) -> Image.Image:
    with reading():
        return _decode(source, None)[0]


def _decode(source: Path | io.BytesIO, side: int | None) -> tuple[Image.Image, tuple[int, int]]:
    try:
        opened = Image.open(source)
    except UnidentifiedImageError:
        raise invalid("not an image, and not named as a video, a sound or a .npy file") from None
    with opened:
        width, height = opened.size
        if side:
            opened.draft(None, (side, side))
        is_reduced = opened.size != (width, height)
        opened.decodermaxblock = _READ_BYTES
        opened.load()
        if opened.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
            width, height = height, width
        ImageOps.exif_transpose(opened, in_place=True)
    return _in_bytes(opened), (width, height) if is_reduced else opened.size


def _in_bytes(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow would clip.
    require(image.mode not in ("I", "F"), "32-bit pixels have no set range; pass a .npy file")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        ink, screen = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        with suppress(ImageCms.PyCMSError):  # Editors leave an RGB profile behind.
            return ImageCms.profileToProfile(image, ink, screen, outputMode="RGB") or image
    return image


def converted(image: Image.Image, mode: str) -> Image.Image:
    """What is transparent turns white, unless the mode keeps it. Its own colour is arbitrary."""
    if mode != "RGBA" and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
