"""The figures of `nndriver bench`."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from nndriver.backend.contract import KernelTime
from nndriver.cli import common
from nndriver.formats.model import Model
from nndriver.interface import PreparedModel
from nndriver.model.types import Array

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_WARM_UP_RUNS = 3
PROFILED_RUNS = 5


def latency(prepared: PreparedModel, arrays: list[Array], runs: int) -> dict[str, float]:
    samples = []
    for _ in common.tracked(range(_WARM_UP_RUNS + runs), "Timing"):
        start = time.perf_counter()
        prepared.execute(arrays)
        samples.append((time.perf_counter() - start) * 1e3)
    return {name: float(np.percentile(samples[-runs:], p)) for name, p in _PERCENTILES.items()}


def names(profile: Sequence[KernelTime]) -> list[str]:
    return [kernel.name for kernel in profile]


def kernel_report(times: Sequence[KernelTime], model: Model | None) -> dict[str, Any]:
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


def row(kernel: dict[str, Any]) -> tuple[str, ...]:
    units = {"us": 1, "bytes": 1e3, "gb_per_s": 1, "arithmetic": 1e6, "gflop_per_s": 1}
    figures = ("" if kernel[k] is None else f"{kernel[k] / unit:.1f}" for k, unit in units.items())
    return kernel["name"], _as_ranges(kernel["operations"]), *figures


def _as_ranges(positions: Sequence[int]) -> str:
    members = set(positions)
    firsts = sorted(each for each in members if each - 1 not in members)
    lasts = sorted(each for each in members if each + 1 not in members)
    return " ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
