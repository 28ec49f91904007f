"""A classifier's accuracy on files that are sorted into one folder for each class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from nndriver.errors import require
from nndriver.formats.labels import Labels

_MOST_NAMED = 5


def _simplified(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def classes_of_folders(
    folders: Sequence[str], labels: Labels, count: int
) -> tuple[dict[str, set[int]], str]:
    """The classes that are right for each folder, and how they were found, in words."""
    whole, parts = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for index, label in labels.items():
        whole[_simplified(label)].add(index)
        # ImageNet's labels list synonyms, and may start with WordNet's number.
        for synonym in re.split(r",|(?<=^n\d{8}) ", label):
            parts[_simplified(synonym)].add(index)
    found = {x: whole.get(_simplified(x)) or parts[_simplified(x)] for x in folders}
    if all(found.values()):
        return found, "by the labels"
    if all(each.isdecimal() and int(each) < count for each in folders):
        return {each: {int(each)} for each in folders}, "by their numbers"
    unknown = [each for each in folders if not found[each]]
    named = ", ".join(map(repr, unknown[:_MOST_NAMED])) + ", ..." * (len(unknown) > _MOST_NAMED)
    require(not labels, f"no label matches the folder(s) {named}: rename them, or pass --labels")
    require(
        len(folders) == count,
        f"the model has {count} classes and no labels, so the folder(s) {named} cannot be matched: "
        "pass --labels, or name each folder by its class's number",
    )
    order = {name: {index} for index, name in enumerate(sorted(folders))}
    return order, "in alphabetical order (assumed: the model has no labels, so check --labels)"


class Tally:
    def __init__(self, right: dict[str, set[int]], labels: Labels, top: int) -> None:
        self._right, self._top = right, top
        self._labels = labels or {min(classes): name for name, classes in right.items()}
        self._totals, self._firsts, self._in_top = Counter[str](), Counter[str](), Counter[str]()
        self._mistakes: list[dict[str, Any]] = []

    def add(self, file: str, folder: str, best: Sequence[int]) -> None:
        self._totals[folder] += 1
        self._in_top[folder] += not self._right[folder].isdisjoint(best)
        if best[0] in self._right[folder]:
            self._firsts[folder] += 1
        else:
            label = self._labels.get(best[0], "")
            self._mistakes.append(
                {"file": file, "folder": folder, "index": best[0], "label": label}
            )

    def report(self) -> dict[str, Any]:
        total = self._totals.total()
        return {
            "items": total,
            "correct": self._firsts.total(),
            "accuracy": self._firsts.total() / total,
            "top": self._top,
            "top_accuracy": self._in_top.total() / total,
            "classes": [
                {
                    "folder": folder,
                    "indexes": sorted(self._right[folder]),
                    "items": count,
                    "accuracy": self._firsts[folder] / count,
                    "top_accuracy": self._in_top[folder] / count,
                }
                for folder, count in self._totals.items()
            ],
            "mistakes": self._mistakes,
        }
