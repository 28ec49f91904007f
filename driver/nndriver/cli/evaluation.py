"""The measuring and the table of `nndriver eval`."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from nndriver.cli import common
from nndriver.cli.job import Items, Pass
from nndriver.decoding.values import ranked
from nndriver.errors import require
from nndriver.formats.labels import Labels
from nndriver.model.types import Array
from nndriver.tools.accuracy import Tally, classes_of_folders
from nndriver.tools.results.classes import Classes
from nndriver.tools.results.outcome import Outcome
from nndriver.tools.results.result import name_of


def _class_of(name: str) -> str:
    return name.partition("/")[0]


def sorted_items(folder: Path) -> Items:
    items = Items.of([folder])
    inside = [each for each in items.sources if "/" in each.name and folder.is_dir()]
    require(inside, f"{folder}: it has no subfolders with files, one for each class")
    for source in items.sources:
        if "/" not in source.name:
            items.skip(source.name, "it is in no class's subfolder")
    items.sources = inside
    return items


def _scores(outcome: Outcome) -> tuple[Array, Labels]:
    result = outcome.result
    assert isinstance(result, Classes)
    if len(result.scores) > 1:
        return result.scores, result.labels
    require(0 <= result.scores[0] <= 1, "the model's one score is not a probability")
    return np.concatenate([1 - result.scores, result.scores]), {}


def measure(job: Pass, items: Items, top: int) -> dict[str, Any]:
    """The windows or frames of one file are one item. The rows of an array are one each."""
    folders = [*dict.fromkeys(_class_of(each.name) for each in items.sources)]
    tally, matched = None, ""

    def item_of(outcome: Outcome) -> tuple[str, int | None]:
        return outcome.sample.name, outcome.sample.part if outcome.sample.time is None else None

    for (name, _), parts in groupby(job.outcomes(), item_of):
        rows, label_sets = zip(*map(_scores, parts), strict=True)
        scores = np.mean(rows, axis=0)
        if tally is None:
            labels = label_sets[0]
            right, matched = classes_of_folders(folders, labels, len(scores))
            tally = Tally(right, labels, min(top, len(scores)))
        tally.add(name, _class_of(name), ranked(scores, top).tolist())
    assert tally is not None
    return tally.report() | {"folders_matched": matched}


def print_report(report: dict[str, Any]) -> None:
    mistaken = {each["folder"]: Counter[str]() for each in report["classes"]}
    for each in report["mistakes"]:
        mistaken[each["folder"]][name_of(each["index"], each["label"])] += 1
    common.print_table(
        ("class", "items", "top 1", f"top {report['top']}", "most often taken for"),
        (
            (
                each["folder"],
                each["items"],
                f"{each['accuracy']:.1%}",
                f"{each['top_accuracy']:.1%}",
                "".join(f"{name} ({n})" for name, n in mistaken[each["folder"]].most_common(1)),
            )
            for each in report["classes"]
        ),
    )
    print(f"Preprocessing: {report['preprocessing']}")
    print(f"Folders are matched to classes {report['folders_matched']}.")
    print(
        f"Accuracy: {report['accuracy']:.1%} ({report['correct']} of {report['items']}); "
        f"top {report['top']}: {report['top_accuracy']:.1%}; {len(report['skipped'])} skipped"
    )
