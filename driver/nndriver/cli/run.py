"""`nndriver run`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from nndriver.cli import common, files
from nndriver.errors import require
from nndriver.formats.labels import Labels, class_count, embedded_labels, read_labels
from nndriver.interface import TensorInfo
from nndriver.model.types import Array, shape_text


def run(
    model: common.ModelPathOrName,
    inputs: files.InputPaths = None,
    outputs: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", help="A .npy file for each output, or one .npz for all."),
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(help="Class names, one to a line.", show_default="those in the model"),
    ] = None,
    labels_encoding: Annotated[
        str | None,
        typer.Option(help="Of labels that are not Unicode, such as cp1252, gbk or shift_jis."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    pixel_range: files.PixelRange = (0.0, 1.0),
    signature: common.Signature = None,
    batch: common.Batch = None,
    half: common.Half = False,
    compute: common.Compute = None,
    server: common.ServerAddress = None,
    as_json: common.AsJson = False,
) -> None:
    """Run a model once."""
    inputs, outputs = inputs or [], outputs or []
    loaded = common.load_unless_named(model, server, signature, batch)
    sources = [*inputs, *([labels] if labels else [])]
    label_sets = [read_labels(labels, warnings.warn, labels_encoding)] if labels else []
    if not isinstance(loaded, str):
        files.check_outputs(outputs, len(loaded.outputs), [model, *sources])
        label_sets = label_sets or embedded_labels(model, warnings.warn, labels_encoding)
    with common.open_or_connect(compute, server) as device:
        prepared = common.prepare(device, loaded, half)
        if isinstance(loaded, str):
            files.check_outputs(outputs, len(prepared.outputs), sources)
        arrays = files.read_inputs(inputs, prepared.inputs, pixel_range)
        with common.working("Running"):
            results, timing = prepared.execute_timed(arrays)
    files.write_outputs(outputs, results)

    reports = [
        _report(*pair, label_sets, top) for pair in zip(prepared.outputs, results, strict=True)
    ]
    if labels:
        sizes = " and ".join(shape_text(each.shape) for each in results)
        require(
            any("top" in each for each in reports),
            f"{labels} names {class_count(label_sets[0])} classes, but the model gives {sizes}; "
            "an extra class is often the background, which needs a first line of its own",
        )
    milliseconds = timing.driver_ns / 1e6
    if as_json:
        common.print_json({"outputs": reports, "placement": prepared.placement, "ms": milliseconds})
        return
    common.print_table(
        ("output", "type", "shape", "largest at", "values"),
        (
            (
                each["name"] or position,
                each["dtype"],
                shape_text(array.shape),
                each["argmax"],
                _glimpse(array),
            )
            for position, (each, array) in enumerate(zip(reports, results, strict=True))
        ),
    )
    for classes in (row for each in reports for row in each.get("top", ())):
        rows = ((each["index"], each["label"], f"{each['score']:.4g}") for each in classes)
        common.print_table(("class", "label", "score"), rows)
    print(f"{milliseconds:.3f} ms; operations: {common.placement_summary(prepared.placement)}")


def _report(info: TensorInfo, array: Array, label_sets: list[Labels], top: int) -> dict[str, Any]:
    argmax = int(array.argmax()) if array.size else None
    report: dict[str, Any] = {
        "name": info.name,
        "dtype": array.dtype.name,
        "shape": array.shape,
        "argmax": argmax,
    }
    is_scores = array.size and array.dtype.kind in "fiu" and all(n == 1 for n in array.shape[1:-1])
    labels = next((each for each in label_sets if array.shape[-1:] == (class_count(each),)), None)
    if is_scores and labels:
        scores = (array.astype(np.float64) - info.zero_point) * (info.scale or 1)
        report["top"] = [
            [
                {"index": int(i), "label": labels.get(i, ""), "score": float(row[i])}
                for i in np.argsort(-row, stable=True)[:top]
            ]
            for row in scores.reshape(-1, array.shape[-1])
        ]
    return report


def _glimpse(array: Array) -> str:
    return np.array2string(array.ravel(), threshold=8, precision=4, max_line_width=200)
