"""The `litert` backend in process, beside LiteRT's own Interpreter at its best thread count.

python benchmarks/litert_overhead.py MODEL.tflite... --output results.json
"""

import json
import os
import time
from pathlib import Path

import numpy as np
import typer
from ai_edge_litert.interpreter import Interpreter
from measuring import error_of, show, timed

import nndriver
from nndriver.cli.files import random_inputs

ROUNDS, RUNS_PER_ROUND = 7, 20
SETTLE_SECONDS = 0.05  # Idle XNNPACK threads spin for a while, and would slow whoever is next.


def litert(path, threads):
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    sources = [each["index"] for each in interpreter.get_input_details()]
    targets = [each["index"] for each in interpreter.get_output_details()]

    def run(inputs):
        for index, array in zip(sources, inputs, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in targets]

    return run


def compare(device, path):
    prepared = device.prepare(nndriver.Model.load(path))
    inputs = random_inputs(prepared.inputs)
    counts = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
    runs = {"ours": prepared.execute} | {count: litert(path, count) for count in counts}
    if not error_of(prepared.execute(inputs), runs[1](inputs)) <= 1e-4:
        raise SystemExit(f"{path.name}: the output is wrong")
    samples = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(SETTLE_SECONDS)
            samples[name] += [timed(run, inputs)[0] for _ in range(RUNS_PER_ROUND + 3)][3:]
    medians = {name: np.median(each) * 1e3 for name, each in samples.items()}
    best = min(counts, key=medians.get)
    return {
        "model": path.stem,
        "ms": medians["ours"],
        "litert_ms": medians[best],
        "litert_threads": best,
        "ratio": medians["ours"] / medians[best],
    }


def main(models: list[Path], output: Path | None = None):
    with nndriver.open(["litert"]) as device:
        rows = [compare(device, path) for path in models]
    show(rows)
    if output:
        output.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    typer.run(main)
