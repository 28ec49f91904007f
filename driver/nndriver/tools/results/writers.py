"""Writes outcomes to files. Each is opened with its first item, so a failed run spoils none."""

import csv
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
from PIL import Image

from nndriver.errors import printable, require
from nndriver.model.types import Array
from nndriver.tools.inputs.listing import Source, is_video
from nndriver.tools.media.access import writing
from nndriver.tools.media.recordings import VideoWriter
from nndriver.tools.results.canvas import Canvas
from nndriver.tools.results.outcome import Outcome
from nndriver.tools.results.result import view_of

PICTURE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
TEXT_SUFFIXES = frozenset({".csv", ".json", ".jsonl", ".tsv", ".txt"})

_STARTS_FORMULA = ("=", "+", "-", "@")
_JPEG_QUALITY = 92
_WIDEST_NAME = 48


class Writer(ABC):
    @abstractmethod
    def add(self, outcome: Outcome) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


def as_text(cell: object) -> object:
    """A spreadsheet would run a name such as =cmd|... as a formula, even in quotes."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(_STARTS_FORMULA) + printable(cell)


class Lines:
    """One line for each item, in the format of a file's extension."""

    def __init__(self, suffix: str, sources: Sequence[Source] = ()) -> None:
        self._suffix = suffix
        self._name_width = min(max((len(x.name) for x in sources), default=0), _WIDEST_NAME)
        self._has_video = any(is_video(each.path) for each in sources)
        self._has_begun, self._headings = False, list[str]()

    def add(self, file: TextIO, outcome: Outcome) -> None:
        if self._suffix in (".csv", ".tsv"):
            self._add_cells(file, outcome)
        elif self._suffix == ".jsonl":
            file.write(json.dumps(outcome.record()) + "\n")
        elif self._suffix == ".json":
            file.write((",\n" if self._has_begun else "[\n") + json.dumps(outcome.record()))
        else:
            sample = outcome.sample
            when = "" if sample.time is None else f"{sample.time:9.3f} s"
            when = when or ("" if sample.part is None else f"  row {sample.part}")
            line = f"{sample.name:{self._name_width}}{when}  {outcome.result.summary()}"
            file.write(printable(line) + "\n")
        self._has_begun = True

    def end(self, file: TextIO) -> None:
        file.write("\n]\n" * (self._suffix == ".json"))

    def _add_cells(self, file: TextIO, outcome: Outcome) -> None:
        sample, dialect = outcome.sample, "excel" if self._suffix == ".csv" else "excel-tab"
        table = csv.writer(file, dialect, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        cells, place = outcome.result.cells(), outcome.place()
        if not self._has_begun:
            # A folder that starts with a photo may go on with a video.
            later = dict.fromkeys(("frame", "time") if self._has_video and sample.view else ())
            self._headings = [*(place | later), *cells]
            csv.writer(file, dialect, lineterminator="\n").writerow(self._headings)
        require({*cells} <= {*self._headings}, f"{sample.name} does not fit the first's columns")
        table.writerow(as_text((place | cells).get(heading)) for heading in self._headings)


class TextFile(Writer):
    def __init__(self, path: Path, lines: Lines) -> None:
        self._path, self._lines = path, lines
        self._file: TextIO | None = None

    def add(self, outcome: Outcome) -> None:
        with writing(self._path):
            self._file = self._file or self._path.open("w", encoding="utf-8", newline="")
            self._lines.add(self._file, outcome)

    def close(self) -> None:
        if self._file:
            with writing(self._path), self._file:
                self._lines.end(self._file)


class Arrays(Writer):
    """One output as a .npy file, or all as a .npz. Items are joined along the first axis."""

    def __init__(self, path: Path, position: int | None, has_many: bool) -> None:
        self._path, self._position, self._has_many = path, position, has_many
        self._items: list[Sequence[Array]] = []
        self._names: list[str] = []

    def add(self, outcome: Outcome) -> None:
        at = self._position
        self._items.append(outcome.outputs if at is None else [outcome.outputs[at]])
        self._names.append(outcome.sample.name)

    def close(self) -> None:
        if not self._items:
            return
        with writing(self._path):
            arrays = [self._joined(each) for each in zip(*self._items, strict=True)]
            with self._path.open("wb") as file:
                if self._position is not None:
                    np.save(file, arrays[0], allow_pickle=False)
                elif self._has_many:
                    np.savez(file, *arrays, files=self._names)
                else:
                    np.savez(file, *arrays)

    def _joined(self, arrays: Sequence[Array]) -> Array:
        joined = arrays[0]
        if self._has_many:
            joined = np.concatenate(arrays) if joined.shape[:1] == (1,) else np.stack(arrays)
        return joined.astype(np.bytes_) if joined.dtype.kind == "O" else joined


def drawn(outcome: Outcome, font: Path | None) -> Image.Image:
    return outcome.result.draw(Canvas(view_of(outcome.sample).photo(), font))


def save_picture(path: Path, picture: Image.Image) -> None:
    with writing(path):
        picture.save(path, quality=_JPEG_QUALITY)


def save_in_folder(folder: Path, outcome: Outcome, font: Path | None) -> None:
    """Under the input's own name, with the number of a frame."""
    sample = outcome.sample
    path = folder.joinpath(*(x for x in Path(sample.name).parts if x not in ("/", "..")))
    if sample.part is not None:
        path = path.with_name(f"{path.name}.{sample.part:06}.jpg")
    elif path.suffix.lower() not in PICTURE_SUFFIXES:
        path = path.with_name(f"{path.name}.png")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    save_picture(path, drawn(outcome, font))


class Video(Writer):
    def __init__(self, path: Path, font: Path | None) -> None:
        self._path, self._font = path, font
        self._video: VideoWriter | None = None

    def add(self, outcome: Outcome) -> None:
        picture, rate = drawn(outcome, self._font), outcome.sample.frame_rate
        assert rate is not None
        self._video = self._video or VideoWriter(self._path, picture.size, rate)
        self._video.add(picture)

    def close(self) -> None:
        if self._video:
            self._video.close()
