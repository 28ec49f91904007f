"""`nndriver bench`."""

import time
from typing import Annotated, Any

import numpy as np
import typer

from nndriver.cli import common, files
from nndriver.formats.model import Model
from nndriver.model.types import Array
from nndriver.runtime.interface import PreparedModel

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_WARM_UP_RUNS = 3
_PROFILED_RUNS = 5


def bench(
    model: common.ModelPath,
    inputs: files.InputPaths = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to time.")] = 100,
    pixel_range: files.PixelRange = (0.0, 1.0),
    signature: common.Signature = None,
    half: common.Half = False,
    compute: common.Compute = None,
    server: common.ServerAddress = None,
    as_json: common.AsJson = False,
) -> None:
    """Time a model, host array to host array, and each of its kernels. Inputs default to random."""
    loaded = Model.load(model, signature=signature)
    with common.open_or_connect(compute, server) as device:
        start = time.perf_counter()
        prepared = common.prepare(device, loaded, half)
        prepare_ms = (time.perf_counter() - start) * 1e3
        arrays = files.given_or_random(inputs, prepared.inputs, pixel_range)
        latency = _latency(prepared, arrays, runs)
        kernels = _kernels(prepared, arrays)

    if as_json:
        common.print_json(
            {
                "runs": runs,
                "prepare_ms": prepare_ms,
                "latency_ms": latency,
                "kernels": kernels,
                "placement": prepared.placement,
            }
        )
        return
    common.print_table(
        ("kernel", "operations", "µs"),
        ((k["name"], " ".join(map(str, k["operations"])), f"{k['us']:.1f}") for k in kernels),
    )
    common.print_table((f"{name} ms" for name in latency), [(f"{v:.3f}" for v in latency.values())])
    summary = common.placement_summary(prepared.placement)
    print(f"{runs} runs; prepared in {prepare_ms:.0f} ms; operations: {summary}")


def _latency(prepared: PreparedModel, arrays: list[Array], runs: int) -> dict[str, float]:
    samples = []
    for _ in common.tracked(range(_WARM_UP_RUNS + runs), "Timing"):
        start = time.perf_counter()
        prepared.execute(arrays)
        samples.append((time.perf_counter() - start) * 1e3)
    return {name: float(np.percentile(samples[-runs:], p)) for name, p in _PERCENTILES.items()}


def _kernels(prepared: PreparedModel, arrays: list[Array]) -> list[dict[str, Any]]:
    runs = [prepared.execute_timed(arrays, kernels=True)[1].kernels for _ in range(_PROFILED_RUNS)]
    return [
        {
            "name": times[0].name,
            "operations": times[0].operations,
            "us": float(np.median([each.duration_ns for each in times])) / 1e3,
        }
        for times in zip(*runs, strict=True)
    ]
