"""`nndriver eval`."""

from collections import Counter
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from nndriver.cli import common
from nndriver.cli import job_options as options
from nndriver.cli.job import Items, Pass, subject_of
from nndriver.decoding.values import ranked
from nndriver.errors import require
from nndriver.formats.labels import Labels
from nndriver.model.types import Array
from nndriver.tools.accuracy import Tally, classes_of_folders
from nndriver.tools.inputs.preprocessing import Resize
from nndriver.tools.results.classes import Classes
from nndriver.tools.results.outcome import Outcome
from nndriver.tools.results.result import Kind, Reading, name_of


def evaluate(
    context: typer.Context,
    model: common.ModelPathOrName,
    folder: Annotated[
        Path,
        typer.Option(
            "--input",
            "-i",
            help="A folder with a subfolder for each class, named by its label or its number.",
        ),
    ],
    labels: options.Labels = None,
    labels_encoding: options.LabelsEncoding = None,
    top: options.Top = 5,
    pixel_range: options.PixelRange = (0.0, 1.0),
    mean: options.Mean = None,
    std: options.Deviation = None,
    resize: options.Resize = Resize.STRETCH,
    sample_rate: options.SampleRate = None,
    features: options.Features = None,
    hop: options.Hop = None,
    signature: common.Signature = None,
    batch: common.Batch = None,
    half: common.Half = False,
    compute: common.Compute = None,
    server: common.ServerAddress = None,
    as_json: common.AsJson = False,
) -> None:
    """Measure a classifier's accuracy on a folder that has one subfolder for each class."""
    choices = options.preprocessing(
        context, pixel_range, mean, std, resize, sample_rate, features, hop
    )
    loaded = common.load_unless_named(model, server, signature, batch)
    subject = subject_of(model, loaded, Reading(Kind.CLASSES), labels, labels_encoding)
    items = _sorted_items(folder)
    with (
        common.device_on_demand(compute, server) as device,
        closing(Pass(device, subject, items, choices, half, batch is None)) as job,
    ):
        report = _measure(job, items, top)
    report |= {"preprocessing": job.feeder.description, "skipped": items.skipped_as_json()}
    if as_json:
        common.print_json(report)
    else:
        _print(report)


def _class_of(name: str) -> str:
    return name.partition("/")[0]


def _sorted_items(folder: Path) -> Items:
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


def _measure(job: Pass, items: Items, top: int) -> dict[str, Any]:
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


def _print(report: dict[str, Any]) -> None:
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
