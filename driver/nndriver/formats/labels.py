"""Class labels, from a file of their own or from the archive at the end of a .tflite."""

import codecs
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from nndriver.errors import DriverError, invalid, located
from nndriver.formats.label_forms import Labels as Labels
from nndriver.formats.label_forms import parse_labels

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# ISO-2022 and UTF-16 can pass for UTF-8, but leave these in the text.
_NOT_IN_TEXT = re.compile("[\0\x1b]")
_ADVICE = "Save it as UTF-8, or name its encoding with `nndriver run --labels-encoding`"
_MAX_BYTES = 16 * 2**20
_YOLO_FILE = "metadata.json"  # Ultralytics keeps the labels there, under "names".
# A RuntimeError stands for encryption, or for an unknown compression.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)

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
    import charset_normalizer  # Slow to import, and seldom needed.

    guess = charset_normalizer.from_bytes(content).best()
    if guess is None:
        raise invalid(f"it is not Unicode, and may not be text. {_ADVICE}")
    warn(f"{name} is not Unicode. It is read as {guess.encoding}, which is a guess. {_ADVICE}")
    return str(guess)


def class_count(labels: Labels) -> int:
    return max(labels, default=-1) + 1


def read_labels(path: Path, warn: Warn, encoding: str | None = None) -> Labels:
    with located(str(path)):
        try:
            return parse_labels(_decode(path.read_bytes(), str(path), encoding, warn))
        except OSError as error:
            raise invalid(f"cannot read it: {error.strerror}") from None


def embedded_labels(
    model: Path, warn: Warn, encoding: str | None = None, names: Sequence[str] = ()
) -> list[Labels]:
    """The labels in the archive appended to a .tflite file. A damaged archive counts as none.

    The files that have these `names` come first, in that order.
    """
    if not model.is_file():  # A pipe has been read already.
        return []
    found = []
    with suppress(*_ARCHIVE_ERRORS), zipfile.ZipFile(model) as archive:
        ranks = {name: rank for rank, name in enumerate(names)}
        for entry in sorted(archive.infolist(), key=lambda x: ranks.get(x.filename, len(names))):
            is_labels = entry.filename.endswith(".txt") or entry.filename in (*names, _YOLO_FILE)
            if is_labels and entry.file_size <= _MAX_BYTES:
                name = f"{entry.filename} in {model}"
                try:
                    found.append(parse_labels(_decode(archive.read(entry), name, encoding, warn)))
                except DriverError as error:
                    warn(f"{name} is ignored: {error.message}")
    return found
