"""Timing and tables."""

import time

import numpy as np
from rich.console import Console
from rich.table import Table

import nndriver

# The package imports each name on first use, which must not fall within a timing.
for _name in nndriver.__all__:
    getattr(nndriver, _name)

ROUNDS = 5
_ROUND_SECONDS, _LEAST_RUNS, _MOST_RUNS = 0.02, 12, 400
_SETTLE_SECONDS = 0.05  # Idle XNNPACK threads spin for a while, and would slow whoever is next.


def median_milliseconds(runs, inputs, rounds=ROUNDS):
    """For each named way to run, in alternating rounds."""
    samples = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            samples[name] += _one_round(run, inputs)
    return {name: float(np.median(each)) * 1e3 for name, each in samples.items()}


def _one_round(run, inputs):
    time.sleep(_SETTLE_SECONDS)
    times, end = [], time.perf_counter() + _ROUND_SECONDS
    while len(times) < _LEAST_RUNS or (time.perf_counter() < end and len(times) < _MOST_RUNS):
        times.append(timed(run, inputs)[0])
    return times[len(times) // 4 :]  # The first runs only warm up.


def error_of(outputs, expected):
    """Relative L2 error for floats, and steps for integers."""
    errors = []
    for output, wanted in zip(outputs, expected, strict=True):
        gap = output.astype(np.float64) - wanted
        is_float = wanted.dtype.kind == "f"
        errors.append(np.linalg.norm(gap) / np.linalg.norm(wanted) if is_float else abs(gap).max())
    return float(np.max(errors))


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def cell(value):
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)


def show(rows):
    headings = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*headings, box=None)
    for row in rows:
        table.add_row(*(cell(row.get(key)) for key in headings))
    Console(width=220, markup=False).print(table)
