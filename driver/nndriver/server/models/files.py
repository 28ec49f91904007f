"""Finds the files of named models, and tells when one has changed."""

import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nndriver.errors import invalid

FIRST_VERSION = "1"
_SUFFIXES = (".tflite", ".json")
_LABELS = "labels.txt"
_IGNORED_PREFIXES = (".", "~", "#")  # Hidden files, Kubernetes' own folders, and editors' copies.

Key = tuple[str, str]
"""A model's name and version."""


@dataclass(frozen=True)
class ModelFile:
    """As it was at one moment. It differs from a later one if the content may."""

    path: Path
    stamp: tuple[int, ...] = ()
    fault: str = ""
    """Why it is no use to read it."""
    labels: Path | None = None


def look_at(path: Path) -> ModelFile:
    """Through links, so that one that points elsewhere is a change. So are new labels."""
    try:
        found = path.stat()
    except OSError as error:
        return ModelFile(path, fault=f"cannot read the model: {error.strerror}")
    if not stat.S_ISREG(found.st_mode):  # Reading a pipe might never end.
        return ModelFile(path, fault="it is not a regular file")
    is_versioned = path.stem == "model" and path.parent.name.isdecimal()
    for folder in path.parents[: 1 + is_versioned]:  # Triton keeps labels beside the versions.
        with suppress(OSError):
            if stat.S_ISREG((labels := (folder / _LABELS).stat()).st_mode):
                return ModelFile(path, _stamp(found) + _stamp(labels), labels=folder / _LABELS)
    return ModelFile(path, _stamp(found))


def look_in(folder: Path) -> dict[Key, ModelFile]:
    """NAME.tflite and NAME.json, and Triton's NAME/VERSION/model.tflite."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise invalid(f"cannot read the model folder {folder}: {error.strerror}") from None
    claims: dict[Key, list[ModelFile]] = defaultdict(list)
    for path in paths:
        if path.name.startswith(_IGNORED_PREFIXES) or not path.name.isprintable():
            continue
        for each in (versions := [*_versions(path)]):
            claims[path.name, str(int(each.parent.name))].append(look_at(each))
        if not versions and path.suffix.lower() in _SUFFIXES:
            claims[path.stem, FIRST_VERSION].append(look_at(path))
    return {key: _only(files, folder) for key, files in claims.items()}


def in_loading_order(keys: Collection[Key]) -> list[Key]:
    """Each name's highest version comes before all older ones, and so has first claim on memory."""
    newest_first = sorted(keys, key=lambda key: -int(key[1]))
    highest = dict(reversed(newest_first))
    return [key for key in keys if highest[key[0]] == key[1]] + [
        key for key in newest_first if highest[key[0]] != key[1]
    ]


def _stamp(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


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
    return ModelFile(first.path, fault=f"{listed} claim one name; keep only one")
