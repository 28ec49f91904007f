"""`nndriver bench`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from nndriver.backend.contract import KernelTime
from nndriver.cli import common, files
from nndriver.cli.trace import write_trace
from nndriver.formats.model import Model
from nndriver.interface import PreparedModel
from nndriver.model.types import Array

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_WARM_UP_RUNS = 3
_PROFILED_RUNS = 5


def bench(
    model: common.ModelPathOrName,
    inputs: files.InputPaths = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to time.")] = 100,
    trace: Annotated[
        Path | None, typer.Option(help="Write one run's kernels as a trace that Perfetto opens.")
    ] = None,
    pixel_range: files.PixelRange = (0.0, 1.0),
    signature: common.Signature = None,
    batch: common.Batch = None,
    half: common.Half = False,
    compute: common.Compute = None,
    server: common.ServerAddress = None,
    as_json: common.AsJson = False,
) -> None:
    """Time a model, host array to host array, and each of its kernels. Inputs default to random."""
    loaded = common.load_unless_named(model, server, signature, batch)
    known = None if isinstance(loaded, str) else loaded
    files.check_outputs([trace] if trace else [], [model, *(inputs or ())])
    with common.open_or_connect(compute, server) as device:
        start = time.perf_counter()
        prepared = common.prepare(device, loaded, half)
        prepare_ms = (time.perf_counter() - start) * 1e3
        arrays = files.given_or_random(inputs, prepared.inputs, pixel_range)
        latency = _latency(prepared, arrays, runs)
        profiles = [
            prepared.execute_timed(arrays, kernels=True)[1].kernels for _ in range(_PROFILED_RUNS)
        ]
    # A backend may change how it runs a model, so only runs like the last are comparable.
    profiles = [each for each in profiles if _names(each) == _names(profiles[-1])]
    kernels = [_kernel_report(times, known) for times in zip(*profiles, strict=True)]
    if trace:
        profiles.sort(key=lambda profile: sum(kernel.duration_ns for kernel in profile))
        write_trace(trace, profiles[len(profiles) // 2], known)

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
        ("kernel", "operations", "µs", "kB", "GB/s", "MFLOP", "GFLOP/s"), map(_row, kernels)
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


def _names(profile: Sequence[KernelTime]) -> list[str]:
    return [kernel.name for kernel in profile]


def _kernel_report(times: Sequence[KernelTime], model: Model | None) -> dict[str, Any]:
    """One kernel's figures, with None for those that the backend does not know."""
    kernel, nanoseconds = times[0], float(np.median([each.duration_ns for each in times]))
    return {
        "name": kernel.name,
        "operations": kernel.operations,
        "types": model and [model.main.operations[position].type for position in kernel.operations],
        "start_us": float(np.median([each.start_ns for each in times])) / 1e3,
        "us": nanoseconds / 1e3,
        "bytes": kernel.bytes_moved or None,
        "gb_per_s": (nanoseconds and kernel.bytes_moved / nanoseconds) or None,
        "arithmetic": kernel.arithmetic or None,
        "gflop_per_s": (nanoseconds and kernel.arithmetic / nanoseconds) or None,
    }


def _row(kernel: dict[str, Any]) -> tuple[str, ...]:
    units = {"us": 1, "bytes": 1e3, "gb_per_s": 1, "arithmetic": 1e6, "gflop_per_s": 1}
    figures = ("" if kernel[k] is None else f"{kernel[k] / unit:.1f}" for k, unit in units.items())
    return kernel["name"], _as_ranges(kernel["operations"]), *figures


def _as_ranges(positions: Sequence[int]) -> str:
    members = set(positions)
    firsts = sorted(each for each in members if each - 1 not in members)
    lasts = sorted(each for each in members if each + 1 not in members)
    return " ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
