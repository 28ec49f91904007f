"""Input and output files of the commands."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nndriver.errors import invalid, require
from nndriver.formats.metadata import Metadata
from nndriver.interface import TensorInfo
from nndriver.model.types import UNKNOWN, Array
from nndriver.tools.inputs.preprocessing import Preprocessing, Scaling
from nndriver.tools.inputs.samples import read_sample


def read_inputs(
    paths: list[Path], wanted: list[TensorInfo], pixel_range: tuple[float, float]
) -> list[Array]:
    black, white = pixel_range
    scaling = Scaling((black,), (white,), "from --pixel-range")
    return read_sample(paths, wanted, Preprocessing(scaling), Metadata())[0].arrays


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


def check_outputs(paths: Sequence[Path], sources: Sequence[Path]) -> None:
    """Before any work is done."""
    taken = {os.path.realpath(path) for path in sources} if paths else set()
    for path in paths:
        require(os.path.isdir(path.parent), f"{path}: its folder does not exist")  # noqa: PTH112
        real = os.path.realpath(path)
        require(real not in taken, f"{path}: this run already reads or writes that file")
        taken.add(real)
