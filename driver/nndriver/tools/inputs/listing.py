"""Finds the files that `--input` names, and tells what they hold by their names."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from nndriver.errors import located, require
from nndriver.tools.media.access import reading
from nndriver.tools.media.recordings import SOUND_SUFFIXES, VIDEO_SUFFIXES

Skip = Callable[[str, str], None]
"""Is told the name of a file that is left out, and why."""


class Medium(Enum):
    PIXELS = "a photo or a video"
    SOUND = "a sound"
    ARRAY = "a .npy file"


class Source(NamedTuple):
    path: Path
    name: str
    """For results. In a lone folder, the path from there."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def medium_of(path: Path) -> Medium:
    """A photo may have any name."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return Medium.ARRAY
    return Medium.SOUND if suffix in SOUND_SUFFIXES else Medium.PIXELS


def holds_many(path: Path) -> bool:
    return os.path.isdir(path) or is_video(path) or medium_of(path) is Medium.SOUND  # noqa: PTH112


def list_sources(
    paths: Sequence[Path], skip: Skip, outputs: Collection[Path] = ()
) -> tuple[list[Source], Medium]:
    """The files of the commonest medium, less the run's own outputs, and that medium."""
    sources, ours = [], {os.path.realpath(each) for each in outputs}

    def name_of(path: Path) -> str:
        return str(path if len(paths) > 1 or path == paths[0] else path.relative_to(paths[0]))

    def skip_path(path: Path, reason: str) -> None:
        skip(name_of(path), reason)

    for path in paths:
        with located(str(path)), reading():
            path.stat()
            files = [*_walk(path, skip_path, ours, set())] if path.is_dir() else [path]
        sources += [Source(each, name_of(each)) for each in files]
    require(sources, f"{', '.join(map(str, paths))}: there are no files")
    Image.preinit()  # The usual formats then come first when a photo is opened.
    known = {*Image.registered_extensions(), *VIDEO_SUFFIXES, *SOUND_SUFFIXES, ".npy"}
    media = Counter(medium_of(x.path) for x in sources if x.path.suffix.lower() in known)
    medium = media.most_common(1)[0][0] if media else Medium.PIXELS
    for source in sources:
        if medium_of(source.path) is not medium:
            skip(source.name, f"not {medium.value}, as most of the others are")
    return [each for each in sources if medium_of(each.path) is medium], medium


def _walk(
    folder: Path, skip: Callable[[Path, str], None], ours: set[str], parents: set[str]
) -> Iterator[Path]:
    """In a file manager's order, through links."""
    real = os.path.realpath(folder)
    if real in parents:
        skip(folder, "a link to a folder that holds it")
        return
    for entry in sorted(os.scandir(folder), key=lambda each: _natural(each.name)):
        path = Path(entry.path)
        try:
            if entry.is_file() and f"{real}/{entry.name}" in ours:
                skip(path, "this run writes it")
            elif entry.name.startswith("."):
                skip(path, "it is hidden")
            elif entry.is_dir():
                yield from _walk(path, skip, ours, parents | {real})
            elif entry.is_file():
                yield path
            else:
                skip(path, "not a file, or a broken link")
        except OSError as error:
            skip(path, f"cannot read it: {error.strerror}")


def _natural(name: str) -> tuple[str, str]:
    """Puts 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name
