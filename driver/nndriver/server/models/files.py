"""Finds the files of named models, and tells when one has changed."""

import stat
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nndriver.errors import invalid

FIRST_VERSION = "1"
_SUFFIXES = (".tflite", ".json")
_IGNORED_PREFIXES = (".", "~", "#")  # Hidden files, Kubernetes' own folders, and editors' copies.


@dataclass(frozen=True)
class ModelFile:
    """As it was at one moment. It differs from a later one if the content may."""

    path: Path
    version: str
    stamp: tuple[int, ...] = ()
    fault: str = ""
    """Why it is no use to read it."""


def look_at(path: Path, version: str = FIRST_VERSION) -> ModelFile:
    """Through links, so that one that points elsewhere is a change."""
    try:
        found = path.stat()
    except OSError as error:
        return ModelFile(path, version, fault=f"cannot read the model: {error.strerror}")
    if not stat.S_ISREG(found.st_mode):  # Reading a pipe might never end.
        return ModelFile(path, version, fault="it is not a regular file")
    return ModelFile(
        path, version, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    )


def look_in(folder: Path) -> dict[str, ModelFile]:
    """NAME.tflite and NAME.json, and the highest version of Triton's NAME/VERSION/model.tflite."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise invalid(f"cannot read the model folder {folder}: {error.strerror}") from None
    claims: dict[str, list[ModelFile]] = defaultdict(list)
    for path in paths:
        if path.name.startswith(_IGNORED_PREFIXES) or not path.name.isprintable():
            continue
        if versions := [*_versions(path)]:
            highest = max(int(each.parent.name) for each in versions)
            latest = (each for each in versions if int(each.parent.name) == highest)
            claims[path.name] += (look_at(each, str(highest)) for each in latest)
        elif path.suffix.lower() in _SUFFIXES:
            claims[path.stem].append(look_at(path))
    return {name: _only(files, folder) for name, files in claims.items()}


def _versions(folder: Path) -> Iterator[Path]:
    try:
        for path in sorted(folder.glob("*/model.*")):
            if path.parent.name.isdecimal() and path.suffix.lower() in _SUFFIXES:
                yield path
    except OSError:  # It is going away.
        return


def _only(files: list[ModelFile], folder: Path) -> ModelFile:
    first, *others = files
    if not others:
        return first
    listed = " and ".join(str(each.path.relative_to(folder)) for each in files)
    return ModelFile(first.path, first.version, fault=f"{listed} claim one name; keep only one")
