"""Reads a photo as a viewer would show it."""

import io
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from nndriver.errors import invalid, require
from nndriver.tools.media.access import reading

_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations.
_READ_BYTES = 2**24  # At a time. A larger file may be no photo, which its first bytes tell.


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
        source, is_file = _source(path)
        image, size = _decode(source, least_side)
    # A file is read again to be drawn on, so that many photos can wait in little memory.
    return Photo(image, size, lambda: read_photo(path).image) if is_file else Photo.of(image)


def _source(path: Path) -> tuple[Path | io.BytesIO, bool]:
    """Its content, unless it is huge, and whether it is a file and not a pipe.

    In few system calls, since a thread waits for the interpreter's lock after each.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        is_file = stat.S_ISREG(status.st_mode)
        if is_file and status.st_size > _READ_BYTES:
            return path, True
        content = os.read(descriptor, status.st_size + 1)
        if not is_file or len(content) != status.st_size:
            content += io.FileIO(descriptor, closefd=False).readall()
        return io.BytesIO(content), is_file
    finally:
        os.close(descriptor)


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
