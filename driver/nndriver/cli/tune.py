"""`nndriver tune`."""

import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nndriver.cli import common
from nndriver.errors import located


class Level(StrEnum):
    RAPID = "rapid"
    NORMAL = "normal"
    EXHAUSTIVE = "exhaustive"


def tune(
    models: Annotated[list[Path], typer.Argument(help=".tflite files or JSON operation lists.")],
    level: Annotated[Level, typer.Option(help="How widely to search.")] = Level.NORMAL,
    half: common.Half = False,
    batch: common.Batch = None,
    signature: common.Signature = None,
    compute: common.Compute = None,
    as_json: common.AsJson = False,
) -> None:
    """Measure ways to run models on this machine, and keep the best for every later prepare."""
    from nndriver.backend.contract import TuningLevel
    from nndriver.backend.discovery import start_backends
    from nndriver.tools.tuning import tune_model

    loaded = [common.load(path, signature, batch) for path in models]
    backends, reports = start_backends(compute), []
    for path, model in zip(models, loaded, strict=True):
        start = time.perf_counter()
        with located(str(path)), common.progress_bar(f"Tuning {path.name}") as progress:
            places = tune_model(
                model, backends, half, TuningLevel[level.name], progress, by_cost=compute is None
            )
        seconds = time.perf_counter() - start
        reports.append({"model": str(path), "seconds": seconds, "kept_in": places})
        if not as_json:
            tuned = f"tuned in {seconds:.0f} s, and kept in {', '.join(places)}"
            print(common.printable(f"{path}: {tuned if places else 'nothing to tune'}"))
    if as_json:
        common.print_json({"level": level, "models": reports})
