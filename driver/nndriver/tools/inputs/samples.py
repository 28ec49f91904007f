"""Reads files as a model's inputs: one file for each input, or many files on all cores."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np

from nndriver.decoding.values import dequantized, quantized
from nndriver.errors import DriverError, located, require
from nndriver.formats.metadata import Metadata
from nndriver.interface import TensorInfo
from nndriver.model.types import UNKNOWN, Array, fits, shape_text
from nndriver.tools.inputs.listing import Medium, Skip, Source, is_video, medium_of
from nndriver.tools.inputs.pixels import PixelEncoder, View, view_of_array
from nndriver.tools.inputs.preprocessing import Preprocessing
from nndriver.tools.inputs.sound import SoundEncoder
from nndriver.tools.media.access import MissingLibrary, reading
from nndriver.tools.media.images import Photo, read_photo
from nndriver.tools.media.recordings import Frame, read_frames
from nndriver.tools.threads import in_order

_AS_THEY_ARE = "none: the array as it is"
_AHEAD_BYTES = 2**28  # Of decoded photos: enough to keep the cores busy while a model compiles.
_SAMPLE_BYTES = 2**15  # Counted besides the pixels, so that tiny photos do not queue without end.


@dataclass(frozen=True)
class Sample:
    """The inputs of one run: a photo, a frame, a window of sound, or arrays."""

    name: str
    arrays: list[Array]
    view: View | None = None
    part: int | None = None
    """Which frame, window or row of its file it is."""
    time: float | None = None
    frame_rate: Fraction | None = None
    progress: float = 0.0
    """How many files come before it, with a fraction for its own."""


def read_array(path: Path) -> Array:
    with reading(), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def require_one_each(paths: Sequence[Path], wanted: Sequence[TensorInfo]) -> None:
    listed = ", ".join(f"{each.dtype} {shape_text(each.shape)}" for each in wanted)
    require(
        len(paths) == len(wanted),
        f"the model takes {len(wanted)} input(s) ({listed}), but --input gave {len(paths)}",
    )


def read_sample(
    paths: Sequence[Path], wanted: Sequence[TensorInfo], choices: Preprocessing, metadata: Metadata
) -> tuple[Sample, str]:
    """From one file for each input. Also says how. A photo or a sound fills every row."""
    require_one_each(paths, wanted)
    arrays, views, words = [], [], []
    for position, (path, info) in enumerate(zip(paths, wanted, strict=True)):
        with located(str(path)):
            if medium_of(path) is Medium.ARRAY:
                arrays.append(read_array(path))
                views.append(view_of_array(arrays[-1]))
                words.append(_AS_THEY_ARE)
                continue
            with reading():
                path.stat()
            feeder = Feeder(medium_of(path), info, choices, Metadata() if position else metadata)
            sample = feeder.only_sample(path)
        arrays.append(sample.arrays[0].repeat(rows_of(info), axis=0))
        views.append(sample.view)
        words.append(feeder.description)
    name = str(paths[0]) if paths else ""
    return Sample(name, arrays, next(filter(None, views), None)), "; ".join(dict.fromkeys(words))


def rows_of(info: TensorInfo) -> int:
    """How many samples one run takes."""
    return abs(info.shape[0]) if info.shape and len(info.shape) > 1 else 1


def converted(array: Array, source: TensorInfo, target: TensorInfo) -> Array:
    """Floats, or the values of one model's input, as those of another model's."""
    if array.dtype.kind == "f" and (target.scale or target.dtype.kind == "f"):
        return quantized(array, target)
    if array.dtype == source.dtype and source.scale:
        return quantized(dequantized(array, source, np.float64), target)
    return array


_Task = Callable[[], Iterable[Sample]]
_Attempt = tuple[int, list[Sample] | DriverError]


class Feeder:
    """Makes rows of one input from files of one medium."""

    def __init__(
        self,
        medium: Medium,
        info: TensorInfo,
        choices: Preprocessing,
        metadata: Metadata,
        arrays_for: TensorInfo | None = None,
    ) -> None:
        """With `arrays_for`, arrays are floats or that input's values, and are converted."""
        self._info, self._arrays_for = info, arrays_for
        self._encoder: PixelEncoder | SoundEncoder | None = None
        if medium is Medium.SOUND or (medium is Medium.PIXELS and metadata.sample_rate):
            self._encoder = SoundEncoder(info, choices, metadata)  # A video has a sound too.
        elif medium is Medium.PIXELS:
            self._encoder = PixelEncoder(info, choices, metadata)
        self.is_sound = isinstance(self._encoder, SoundEncoder)
        self.description = self._encoder.description if self._encoder else _AS_THEY_ARE

    def only_sample(self, path: Path) -> Sample:
        samples = (each for task in self._tasks(Source(path, "")) for each in task())
        first = next(samples)
        require(next(samples, None) is None, "it holds many items, which one run cannot take")
        return first

    @contextmanager
    def samples(self, sources: Sequence[Source], skip: Skip) -> Iterator[Iterator[Sample]]:
        """In order. Reading starts on entry. A file that fails is skipped from there on."""

        def tasks() -> Iterator[tuple[int, _Task]]:
            for position, source in enumerate(sources):
                try:
                    yield from ((position, task) for task in self._tasks(source))
                except DriverError as error:
                    yield position, partial(_raise, error)

        def readable(attempts: Iterable[_Attempt]) -> Iterator[Sample]:
            for position, outcome in attempts:
                if isinstance(outcome, DriverError):
                    skip(sources[position].name, outcome.message)
                else:
                    yield from (replace(x, progress=position + x.progress) for x in outcome)

        with in_order(_attempt, tasks(), ahead=self._photos_ahead(sources)) as attempts:
            yield readable(attempts)

    def _photos_ahead(self, sources: Sequence[Source]) -> int:
        """None of a video's frames, which keep their full size."""
        shape = self._info.shape or ()
        are_photos = isinstance(self._encoder, PixelEncoder) and UNKNOWN not in shape[1:]
        if not are_photos or any(is_video(each.path) for each in sources):
            return 0
        return _AHEAD_BYTES // (math.prod(shape[1:]) * self._info.dtype.itemsize + _SAMPLE_BYTES)

    def _tasks(self, source: Source) -> Iterator[_Task]:
        """The work on a file, in pieces that threads may share."""
        encoder = self._encoder
        if encoder is None:
            yield partial(self._rows, source)
        elif isinstance(encoder, SoundEncoder):
            yield partial(_windows, encoder, source)
        elif is_video(source.path):
            for part, frame in enumerate(read_frames(source.path)):
                yield partial(_frame, encoder, source, part, frame)
        else:
            yield partial(_photo, encoder, source)

    def _rows(self, source: Source) -> Iterator[Sample]:
        array, info = read_array(source.path), self._info
        array = converted(array, self._arrays_for, info) if self._arrays_for else array
        pattern = info.shape and len(info.shape) > 1 and (UNKNOWN, *info.shape[1:])
        require(
            array.dtype == info.dtype and fits(array.shape, pattern or info.shape) and array.size,
            f"it is {array.dtype} {shape_text(array.shape)}, "
            f"and the model takes {info.dtype} {shape_text(info.shape)}",
        )
        rows = np.split(array, len(array)) if pattern else [array]
        for at, row in enumerate(rows):
            part = at if len(rows) > 1 else None
            yield Sample(source.name, [row], view_of_array(row), part, progress=at / len(rows))


def _attempt(placed: tuple[int, _Task]) -> _Attempt:
    position, task = placed
    try:
        return position, [*task()]
    except MissingLibrary:
        raise
    except DriverError as error:
        return position, error


def _raise(error: DriverError) -> list[Sample]:
    raise error


def _photo(encoder: PixelEncoder, source: Source) -> list[Sample]:
    row, view = encoder.encode(read_photo(source.path, encoder.least_side))
    return [Sample(source.name, [row], view)]


def _frame(encoder: PixelEncoder, source: Source, part: int, frame: Frame) -> list[Sample]:
    row, view = encoder.encode(Photo.of(frame.image))
    return [Sample(source.name, [row], view, part, frame.time, frame.rate, frame.progress)]


def _windows(encoder: SoundEncoder, source: Source) -> Iterator[Sample]:
    for part, (row, time, progress) in enumerate(encoder.encode(source.path)):
        yield Sample(source.name, [row], None, part, time, progress=progress)
