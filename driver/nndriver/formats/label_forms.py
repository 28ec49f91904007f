"""The forms in which people keep class labels: lines, tables, JSON and label maps."""

import ast
import csv
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import rapidjson

from nndriver.errors import invalid, require

Labels = dict[int, str]

_NUMBERED = re.compile(r'"?(\d+)"?(?:\s*[:,;\t]\s*|\.?\s+)(.*)')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_FENCED = re.compile(r"\A```\w*\n(.*)```\Z", re.DOTALL)  # As it is copied out of Markdown.
_REMARK = re.compile(r"(?:(?:#|//|```|sep=).*\n\s*)*")
_STARTS_JSON = re.compile(r"""\{\s*["'\d/]|\[\s*["']""")
_INDEX_HEADINGS = ("index", "id", "class id", "class index", "number", "no", "#", "")
_NAME_HEADINGS = ("display name", "label", "name", "class name", "class", "category")
_MOST_TITLE_LINES = 5


def parse_labels(text: str) -> Labels:
    text = unicodedata.normalize("NFC", text.removeprefix("\ufeff")).replace("\xa0", " ")
    text = re.sub(r"\r+\n|\r", "\n", text).strip()
    text = _FENCED.sub(r"\1", text).strip()
    lines = [line.strip() for line in text.split("\n")]
    require(text, "it has no labels")
    for form in (_from_json, _from_label_map, _from_yaml):
        if (labels := form(text)) is not None:
            require(labels, "it has no labels")
            return labels
    return _from_table(lines) or _from_numbered(lines) or _from_lines(lines)


def _from_json(text: str) -> Labels | None:
    """Or from Python's way of printing the same."""
    remarks = _REMARK.match(text)
    text = text[remarks.end() if remarks else 0 :].removesuffix("```")
    try:
        document = rapidjson.loads(
            text, parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
        )
    except (ValueError, RecursionError) as error:
        if not _STARTS_JSON.match(text):
            return None
        try:
            document = ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise invalid(f"it starts as JSON does, but is not valid: {error}") from None
    if isinstance(document, dict):
        document = document.get("names") or document.get("id2label") or document
    if isinstance(document, list):
        return dict(enumerate(map(_name, document)))
    if not isinstance(document, dict):
        return None
    if all(str(key).isdecimal() for key in document):
        return dict(sorted((int(key), _name(name)) for key, name in document.items()))
    are_numbers = all(type(each) is int and each >= 0 for each in document.values())
    other = next(key for key in document if not str(key).isdecimal())
    require(are_numbers, f"its keys must be class numbers, and {str(other)[:40]!r} is not")
    return dict(sorted((index, str(name)) for name, index in document.items()))


def _name(value: Any) -> str:
    if isinstance(value, list) and value:  # Keras lists a WordNet number, and then the name.
        value = value[-1]
    return "" if value is None else str(value).strip()


def _from_label_map(text: str) -> Labels | None:
    """The .pbtxt of TensorFlow's detectors, in which 0 is the background."""
    items = re.split(r"^\s*item\s*\{", text, flags=re.MULTILINE)[1:]
    labels = {0: "background"}
    for item in items:
        index = re.search(r"\bid\s*:\s*(\d+)", item)
        names = (
            re.search(rf"""\b{key}\s*:\s*(["'])(.*?)\1""", item) for key in ("display_name", "name")
        )
        if index is None or (name := next(filter(None, names), None)) is None:
            raise invalid("an item of its label map lacks an id or a name")
        labels[int(index[1])] = name[2]
    return labels if items else None


def _from_yaml(text: str) -> Labels | None:
    """The "names" of a YOLO data set."""
    found = re.search(
        r"^names:[ \t]*(?:(\[[^\]]*\])|(?:#.*)?((?:\n[ \t-].*)+))", text, re.MULTILINE
    )
    if found is None:
        return None
    entries = found[1][1:-1].split(",") if found[1] else found[2].strip().split("\n")
    lines = [each.partition(" #")[0].strip().removeprefix("- ") for each in entries if each.strip()]
    labels = _from_numbered(lines) or dict(enumerate(lines))
    return {index: name.strip("'\"") for index, name in labels.items()}


def _from_table(lines: Sequence[str]) -> Labels | None:
    """Columns under a heading, as a spreadsheet saves them."""
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        delimiter = max(",;\t", key=line.count)
        headings = [x.strip(' "').replace("_", " ").casefold() for x in line.split(delimiter)]
        name = next((headings.index(each) for each in _NAME_HEADINGS if each in headings), None)
        index = next((headings.index(each) for each in _INDEX_HEADINGS if each in headings), None)
        if name is None or index is None:
            continue
        try:
            body = (f"{each}\n" for each in lines[start + 1 :])
            rows = [*csv.reader(body, delimiter=delimiter, skipinitialspace=True)]
        except csv.Error as error:
            raise invalid(f"its table cannot be read: {error}") from None
        labels = {}
        for number, row in enumerate(rows, start + 2):
            cells = [*(" ".join(each.split()) for each in row), *[""] * len(headings)]
            cells[index] = cells[index].removesuffix(".0")
            if any(cells) and [x.casefold() for x in cells[: len(headings)]] != headings:
                require(cells[index].isdecimal(), f"line {number} has no class number")
                require(int(cells[index]) not in labels, f"line {number} repeats a class number")
                labels[int(cells[index])] = cells[name]
        require(labels, "it has no labels")
        return dict(sorted(labels.items()))
    return None


def _from_numbered(lines: Sequence[str]) -> Labels | None:
    rows = [(line, _NUMBERED.fullmatch(line)) for line in lines if line.strip(",;")]
    pairs = [(int(found[1]), _unquoted(found[2].rstrip(",;"))) for _, found in rows if found]
    numbers = [number for number, _ in pairs]
    others = [line for line, found in rows if not found and not line.startswith(("#", "//"))]
    if not pairs or len({*numbers}) < len(numbers):
        return None
    if others:  # A title may come before a class 0.
        has_title = len(others) < min(len(pairs), _MOST_TITLE_LINES) and numbers[0] == 0
        if not has_title or not all(found for _, found in rows[-len(pairs) :]):
            return None
    # Labels such as "10 km" begin with numbers too, but do not count up from 0 or 1.
    is_rising = numbers == sorted(numbers) and numbers[0] <= 1
    return dict(sorted(pairs)) if is_rising or sorted(numbers) == [*range(len(numbers))] else None


def _from_lines(lines: Sequence[str]) -> Labels:
    """An empty line is a class with no name, unless there is one after every name."""
    is_double_spaced = len(lines) > 3 and all(lines[::2]) and not any(lines[1::2])
    return dict(enumerate(map(_unquoted, lines[::2] if is_double_spaced else lines)))


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a name that has a comma."""
    found = _QUOTED.fullmatch(name)
    return found[1].replace('""', '"') if found else name
