"""What the benchmarks share."""

import time

import numpy as np
from rich.console import Console
from rich.table import Table


def error_of(outputs, expected):
    """Relative L2 error for floats, and steps for integers."""
    errors = []
    for output, wanted in zip(outputs, expected, strict=True):
        gap = output.astype(np.float64) - wanted
        is_float = wanted.dtype.kind == "f"
        errors.append(np.linalg.norm(gap) / np.linalg.norm(wanted) if is_float else abs(gap).max())
    return float(max(errors))


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def show(rows):
    table = Table(*rows[0])
    for row in rows:
        table.add_row(*(f"{v:.4g}" if isinstance(v, float) else str(v) for v in row.values()))
    Console(width=160).print(table)
