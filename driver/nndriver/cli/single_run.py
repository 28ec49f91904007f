"""The report of a run on one photo, or on one file for each input."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nndriver.cli import common
from nndriver.decoding.values import dequantized
from nndriver.interface import TensorInfo
from nndriver.model.types import Array, shape_text
from nndriver.tools.media.access import writing
from nndriver.tools.results.classes import Classes
from nndriver.tools.results.outcome import Outcome
from nndriver.tools.results.result import Reading
from nndriver.tools.results.tensors import Tensors, glimpse


def output_reports(
    infos: Sequence[TensorInfo], arrays: Sequence[Array], reading: Reading
) -> list[dict[str, Any]]:
    return [_output_report(*pair, reading) for pair in zip(infos, arrays, strict=True)]


def _output_report(info: TensorInfo, array: Array, reading: Reading) -> dict[str, Any]:
    argmax = int(array.argmax()) if array.size else None
    report: dict[str, Any] = {
        "name": info.name,
        "dtype": array.dtype.name,
        "shape": array.shape,
        "argmax": argmax,
    }
    is_scores = array.size and array.dtype.kind in "fiu" and all(n == 1 for n in array.shape[1:-1])
    if is_scores and array.ndim and (labels := reading.labels(array.shape[-1])):
        rows = dequantized(array, info, np.float64).reshape(-1, array.shape[-1])
        report["top"] = [Classes(row, labels, reading.top).fields()["classes"] for row in rows]
    return report


def write_report(path: Path, report: dict[str, Any], outcome: Outcome) -> None:
    """Where the results are the outputs themselves, the file has all of their values."""
    if isinstance(outcome.result, Tensors | Classes):
        report = report | Tensors(outcome.outputs).fields()
    with writing(path):
        path.write_text(json.dumps(report) + "\n")


def print_report(report: dict[str, Any], outcome: Outcome, has_labels: bool) -> None:
    result, pairs = outcome.result, enumerate(zip(report["outputs"], outcome.outputs, strict=True))
    # The numbers behind boxes, masks and landmarks would only bury them.
    shown = 5 if isinstance(result, Tensors | Classes) else 3
    outputs = [
        (each["name"] or at, each["dtype"], shape_text(x.shape), each["argmax"], glimpse(x))
        for at, (each, x) in pairs
    ]
    headings = ("output", "type", "shape", "largest at", "values")
    common.print_table(headings[:shown], (row[:shown] for row in outputs))
    tops = [row for each in report["outputs"] for row in each.get("top", ())]
    if tops and isinstance(result, Tensors | Classes):
        for classes in tops:
            rows = ((x["index"], x["label"], f"{np.float64(x['score']):.4g}") for x in classes)
            common.print_table(("class", "label", "score"), rows)
    elif table := result.table():
        common.print_table(*table)
        if "label" in table[0] and not has_labels:
            print("The model does not name its classes: --labels FILE does.")
    elif not isinstance(result, Tensors):
        print(common.printable(f"  {result.summary()}"), end="\n\n")
    print(f"Preprocessing: {report['preprocessing']}")
    print(f"{report['ms']:.3f} ms; operations: {common.placement_summary(report['placement'])}")
