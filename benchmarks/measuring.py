"""What the benchmarks share."""

import os
import time

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from rich.console import Console
from rich.table import Table

THREAD_COUNTS = [n for n in (1, 2, 4, 8, 16) if n <= len(os.sched_getaffinity(0))]
ROUNDS, RUNS_PER_ROUND, WARM_UP_RUNS = 7, 20, 3
SETTLE_SECONDS = 0.05  # Idle XNNPACK threads spin for a while, and would slow whoever is next.


def litert_cpu(path, threads=1, kernels=OpResolverType.AUTO):
    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    sources = [each["index"] for each in interpreter.get_input_details()]
    targets = [each["index"] for each in interpreter.get_output_details()]

    def run(inputs):
        for index, array in zip(sources, inputs, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in targets]

    return run


def median_milliseconds(runs, inputs):
    """For each named way to run, in alternating rounds."""
    samples = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(SETTLE_SECONDS)
            times = [timed(run, inputs)[0] for _ in range(WARM_UP_RUNS + RUNS_PER_ROUND)]
            samples[name] += times[WARM_UP_RUNS:]
    return {name: float(np.median(each)) * 1e3 for name, each in samples.items()}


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
    Console(width=200).print(table)
