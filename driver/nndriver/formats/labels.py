"""Class labels, from a file of their own or from the archive at the end of a .tflite."""

import json
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from nndriver.errors import DriverError, invalid, located, require

_NUMBERED = re.compile(r"(\d+)(?:\s*[:,;\t]\s*|\.?\s+)(.*)")
_MAX_BYTES = 16 * 2**20
# A RuntimeError stands for encryption, or for an unknown compression.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)

Labels = dict[int, str]


def parse_labels(content: bytes) -> Labels:
    """Reads JSON (a list or an object), or one label a line, with or without its number."""
    decoded = charset_normalizer.from_bytes(content).best()
    require(decoded is not None, "it is not text")
    text = str(decoded).removeprefix("\ufeff").strip()
    require(text, "it has no labels")
    with suppress(ValueError):
        match json.loads(text):
            case list(names):
                return dict(enumerate(map(str, names)))
            case dict(named):
                require(all(map(str.isdecimal, named)), "its keys must be class numbers")
                return {int(key): str(name) for key, name in named.items()}
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text)]
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    numbered = {int(each[1]): each[2] for each in matches if each}
    # Labels such as "10 km" begin with numbers too, but not with rising ones from 0 or 1.
    if len(numbered) == len(matches) and list(numbered) == sorted(numbered) and min(numbered) <= 1:
        return numbered
    return dict(enumerate(lines))


def class_count(labels: Labels) -> int:
    return max(labels, default=-1) + 1


def read_labels(path: Path) -> Labels:
    with located(str(path)):
        try:
            return parse_labels(path.read_bytes())
        except OSError as error:
            raise invalid(f"cannot read it: {error.strerror}") from None


def embedded_labels(model: Path) -> list[Labels]:
    """The labels in the archive appended to a .tflite file. A damaged archive counts as none."""
    found = []
    if not model.is_file():  # A pipe has been read already.
        return []
    with suppress(*_ARCHIVE_ERRORS, DriverError), zipfile.ZipFile(model) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith(".txt") and entry.file_size <= _MAX_BYTES:
                found.append(parse_labels(archive.read(entry)))
    return found
