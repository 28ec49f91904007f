"""Sorts the `--output` files of `run` by their extensions, and refuses those that cannot work."""

import mimetypes
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from nndriver.cli.files import check_outputs
from nndriver.errors import require
from nndriver.tools.inputs.listing import Source, is_video
from nndriver.tools.media.recordings import SOUND_SUFFIXES, VIDEO_SUFFIXES
from nndriver.tools.results import writers
from nndriver.tools.results.canvas import load_font
from nndriver.tools.results.kind import Kind
from nndriver.tools.results.outcome import Outcome
from nndriver.tools.results.reader import ResultReader

_OTHER_FORMATS = SOUND_SUFFIXES | {".heic", ".parquet", ".xlsx", ".yaml"}


class Destinations:
    def __init__(self, names: Sequence[str], has_many: bool, font: Path | None) -> None:
        self.paths, self._has_many, self._font = [*map(Path, names)], has_many, font
        self.texts: list[Path] = []
        self._pictures: list[Path] = []
        self._videos: list[Path] = []
        self._folders: list[Path] = []
        self._archives: list[Path] = []
        self._arrays: list[Path] = []
        for name, path in zip(names, self.paths, strict=True):
            self._group_of(name, path.suffix.lower()).append(path)
        if font:
            load_font(font, 10)

    def _group_of(self, name: str, suffix: str) -> list[Path]:
        if name.endswith("/") or os.path.isdir(name) or (self._has_many and not suffix):  # noqa: PTH112
            return self._folders
        for suffixes, group in (
            (writers.TEXT_SUFFIXES, self.texts),
            (writers.PICTURE_SUFFIXES, self._pictures),
            (VIDEO_SUFFIXES, self._videos),
            ((".npz",), self._archives),
            ((".npy", ""), self._arrays),
        ):
            if suffix in suffixes:
                return group
        promised = mimetypes.MimeTypes().guess_type(f"name{suffix}")[0]
        require(
            promised in (None, "application/octet-stream") and suffix not in _OTHER_FORMATS,
            f"{name}: {suffix} cannot be written. "
            "Use .png, .jpg, .mp4, .json, .jsonl, .csv, .tsv, .txt, .npy or .npz",
        )
        warnings.warn(f"{name} is written in NumPy's .npy format", stacklevel=1)
        return self._arrays

    def check_files(self, sources: Sequence[Path], others: Sequence[Path]) -> None:
        """`others` are files that the run reads besides its items."""
        check_outputs(self.paths, [*sources, *others])
        require(
            not (self._has_many and self._pictures),
            "one picture cannot show many items: name a folder, as in -o pictures/, "
            "or for a video a file such as out.mp4",
        )
        is_one_video = len(sources) == 1 and is_video(sources[0])
        require(is_one_video or not self._videos, "a video can be made only of one video")
        for folder in self._folders:
            require(folder.is_dir() or not folder.exists(), f"{folder}: it is not a folder")
            inside = os.path.realpath(folder) + os.sep
            require(
                not any(os.path.realpath(each).startswith(inside) for each in sources),
                f"{folder}: it holds inputs, which their pictures could replace",
            )

    def check_count(self, count: int) -> None:
        require(
            len(self._arrays) in (0, count),
            f"the model has {count} outputs: give --output for each, or one that ends in .npz",
        )

    def check_result(self, reader: ResultReader, outcome: Outcome) -> None:
        """Outputs with no clear meaning stay numbers, which is an error only for a picture."""
        if self._pictures or self._videos or self._folders:
            require(outcome.sample.view, "results are drawn on an image, and the input is not one")
            unknown = "the outputs have no form that can be drawn: if they do, name it with --kind"
            require(reader.kind not in (Kind.RAW, Kind.ANOMALY), reader.doubt or unknown)
        elif reader.doubt:
            warnings.warn(f"the outputs are shown as numbers: {reader.doubt}", stacklevel=1)

    def writers(self, sources: Sequence[Source] = ()) -> list[writers.Writer]:
        """For the files that take every item, in order."""
        texts = (x for x in self.texts if self._has_many or x.suffix.lower() != ".json")
        return [
            *(writers.TextFile(x, writers.Lines(x.suffix.lower(), sources)) for x in texts),
            *(writers.Arrays(x, at, self._has_many) for at, x in enumerate(self._arrays)),
            *(writers.Arrays(x, None, self._has_many) for x in self._archives),
            *(writers.Video(x, self._font) for x in self._videos),
        ]

    @property
    def has_folders(self) -> bool:
        return bool(self._folders)

    def save_pictures(self, outcome: Outcome) -> Outcome:
        """Safe from many threads."""
        for path in self._pictures:
            writers.save_picture(path, writers.drawn(outcome, self._font))
        for folder in self._folders:
            writers.save_in_folder(folder, outcome, self._font)
        return outcome
