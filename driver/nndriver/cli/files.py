"""Input and output files of the commands."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageOps, UnidentifiedImageError

from nndriver.errors import invalid, located, require
from nndriver.interface import TensorInfo
from nndriver.model.types import UNKNOWN, Array, shape_text

InputPaths = Annotated[
    list[Path] | None,
    typer.Option("--input", "-i", help="A .npy file or an image. Give one for each input."),
]
PixelRange = Annotated[
    tuple[float, float],
    typer.Option(help="What black and white become when an image feeds a float input."),
]

_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_inputs(
    paths: list[Path], wanted: list[TensorInfo], pixel_range: tuple[float, float]
) -> list[Array]:
    listed = ", ".join(f"{each.dtype} {shape_text(each.shape)}" for each in wanted)
    require(
        len(paths) == len(wanted),
        f"the model takes {len(wanted)} input(s) ({listed}), but --input gave {len(paths)}",
    )
    arrays = []
    for path, info in zip(paths, wanted, strict=True):
        with located(str(path)):
            try:
                if path.suffix.lower() == ".npy":
                    with path.open("rb") as file:
                        arrays.append(np.lib.format.read_array(file, allow_pickle=False))
                else:
                    arrays.append(_read_image(path, info, pixel_range))
            except UnidentifiedImageError:
                raise invalid("not an image, and not named .npy") from None
            except (OSError, ValueError, MemoryError, Image.DecompressionBombError) as error:
                reason = getattr(error, "strerror", None) or error
                raise invalid(f"cannot read it: {reason}") from None
    return arrays


def _read_image(path: Path, info: TensorInfo, pixel_range: tuple[float, float]) -> Array:
    with Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
    shape = info.shape or ()
    require(
        len(shape) == 4 and shape[3] in _IMAGE_MODES,
        f"an image fits [batch, height, width, 1, 3 or 4], not {shape_text(info.shape)}",
    )
    require(image.mode not in ("I", "F"), "32-bit pixels have no set range; pass a .npy file")
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    width, height = (
        given if wanted == UNKNOWN else wanted
        for given, wanted in zip(image.size, (shape[2], shape[1]), strict=True)
    )
    resized = image.convert(_IMAGE_MODES[shape[3]]).resize(
        (width, height), Image.Resampling.BILINEAR
    )
    pixels = np.asarray(resized).reshape(1, height, width, -1).repeat(abs(shape[0]), axis=0)
    if info.dtype.kind == "f":
        black, white = pixel_range
        return np.asarray(black + pixels / 255 * (white - black), info.dtype)
    require(info.dtype.name in ("uint8", "int8"), f"an image cannot feed an input of {info.dtype}")
    return np.asarray(pixels.astype(np.int16) + np.iinfo(info.dtype).min, info.dtype)


def random_inputs(wanted: list[TensorInfo]) -> list[Array]:
    random, arrays = np.random.default_rng(0), []
    for position, info in enumerate(wanted):
        if info.shape is None or UNKNOWN in info.shape[1:]:
            raise invalid(f"input {position} has no fixed shape, so it needs --input")
        shape = tuple(map(abs, info.shape))
        values: Array
        if info.dtype.kind == "O":
            values = np.full(shape, b"", object)
        elif info.scale:
            limits = np.iinfo(info.dtype)
            values = random.integers(limits.min, limits.max, shape, endpoint=True)
        else:  # Plain integers are often indexes, for which only 0 is sure to be legal.
            values = random.random(shape) if info.dtype.kind == "f" else np.zeros(shape)
        arrays.append(np.asarray(values, info.dtype))
    return arrays


def given_or_random(
    paths: list[Path] | None, wanted: list[TensorInfo], pixel_range: tuple[float, float]
) -> list[Array]:
    return read_inputs(paths, wanted, pixel_range) if paths else random_inputs(wanted)


def _is_archive(paths: list[Path]) -> bool:
    return len(paths) == 1 and paths[0].suffix.lower() == ".npz"


def check_outputs(paths: list[Path], count: int, sources: list[Path]) -> None:
    """Before any work is done."""
    require(
        len(paths) in (0, count) or _is_archive(paths),
        f"the model has {count} outputs: give --output for each, or one that ends in .npz",
    )
    taken = {path.resolve() for path in sources}
    for path in paths:
        require(path.parent.is_dir(), f"{path}: its folder does not exist")
        require(path.resolve() not in taken, f"{path}: this run already reads or writes that file")
        taken.add(path.resolve())


def write_outputs(paths: list[Path], arrays: list[Array]) -> None:
    arrays = [each.astype(np.bytes_) if each.dtype.kind == "O" else each for each in arrays]
    for position, path in enumerate(paths):
        try:
            with path.open("wb") as file:
                if _is_archive(paths):
                    np.savez(file, *arrays)
                else:
                    np.save(file, arrays[position], allow_pickle=False)
        except OSError as error:
            raise invalid(f"{path}: cannot write it: {error.strerror or error}") from None
