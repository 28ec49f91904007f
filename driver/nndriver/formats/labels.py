"""Class labels, from a file of their own or from the archive at the end of a .tflite."""

import codecs
import json
import re
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from nndriver.errors import DriverError, invalid, located, require

_NUMBERED = re.compile(r"(\d+)(?:\s*[:,;\t]\s*|\.?\s+)(.*)")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# ISO-2022 and UTF-16 can pass for UTF-8, but leave these in the text.
_NOT_IN_TEXT = re.compile("[\0\x1b]")
_ADVICE = "Save it as UTF-8, or name its encoding with `nndriver run --labels-encoding`"
_MAX_BYTES = 16 * 2**20
# A RuntimeError stands for encryption, or for an unknown compression.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)

Labels = dict[int, str]
Warn = Callable[[str], None]
"""Is told of an encoding that was guessed, and of labels that were left out."""


def _decode(content: bytes, name: str, encoding: str | None, warn: Warn) -> str:
    """A byte-order mark decides first, then `encoding`. A guess is the last resort."""
    if encoding and not content.startswith(_BYTE_ORDER_MARKS):
        try:
            return content.decode(encoding)
        except LookupError:
            raise invalid(f"there is no text encoding called {encoding!r}") from None
        except UnicodeError as error:
            raise invalid(f"it is not in {encoding}: {error}") from None
    with suppress(UnicodeError):
        if not _NOT_IN_TEXT.search(text := content.decode(json.detect_encoding(content))):
            return text
    guess = charset_normalizer.from_bytes(content).best()
    if guess is None:
        raise invalid(f"it is not Unicode, and may not be text. {_ADVICE}")
    warn(f"{name} is not Unicode. It is read as {guess.encoding}, which is a guess. {_ADVICE}")
    return str(guess)


def parse_labels(text: str) -> Labels:
    """Reads JSON (a list or an object), or one label a line, with or without its number."""
    text = text.removeprefix("\ufeff").strip()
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


def read_labels(path: Path, warn: Warn, encoding: str | None = None) -> Labels:
    with located(str(path)):
        try:
            return parse_labels(_decode(path.read_bytes(), str(path), encoding, warn))
        except OSError as error:
            raise invalid(f"cannot read it: {error.strerror}") from None


def embedded_labels(model: Path, warn: Warn, encoding: str | None = None) -> list[Labels]:
    """The labels in the archive appended to a .tflite file. A damaged archive counts as none."""
    if not model.is_file():  # A pipe has been read already.
        return []
    found = []
    with suppress(*_ARCHIVE_ERRORS), zipfile.ZipFile(model) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith(".txt") and entry.file_size <= _MAX_BYTES:
                name = f"{entry.filename} in {model}"
                try:
                    found.append(parse_labels(_decode(archive.read(entry), name, encoding, warn)))
                except DriverError as error:
                    warn(f"{name} is ignored: {error.message}")
    return found
