"""`nndriver run`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from nndriver.cli import common, files
from nndriver.model.model import Model
from nndriver.model.types import Array, shape_text


def run(
    model: common.ModelPath,
    inputs: files.InputPaths = None,
    outputs: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", help="A .npy file for each output, or one .npz for all."),
    ] = None,
    pixel_range: files.PixelRange = (0.0, 1.0),
    compute: common.Compute = None,
    server: common.ServerAddress = None,
    as_json: common.AsJson = False,
) -> None:
    """Run a model once."""
    inputs, outputs = inputs or [], outputs or []
    loaded = Model.load(model)
    files.check_outputs(outputs, len(loaded.main.outputs), [model, *inputs])
    with common.open_or_connect(compute, server) as device:
        prepared = common.prepare(device, loaded)
        arrays = files.read_inputs(inputs, prepared.inputs, pixel_range)
        with common.working("Running"):
            results, timing = prepared.execute_timed(arrays)
    files.write_outputs(outputs, results)

    summaries = [_summary(i.name, each) for i, each in zip(prepared.outputs, results, strict=True)]
    milliseconds = timing.driver_ns / 1e6
    if as_json:
        common.print_json(
            {"outputs": summaries, "placement": prepared.placement, "ms": milliseconds}
        )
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
            for position, (each, array) in enumerate(zip(summaries, results, strict=True))
        ),
    )
    print(f"{milliseconds:.3f} ms; operations: {common.placement_summary(prepared.placement)}")


def _summary(name: str, array: Array) -> dict[str, Any]:
    argmax = int(array.argmax()) if array.size else None
    return {"name": name, "dtype": array.dtype.name, "shape": array.shape, "argmax": argmax}


def _glimpse(array: Array) -> str:
    return np.array2string(array.ravel(), threshold=8, precision=4, max_line_width=200)
