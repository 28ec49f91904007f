"""The `litert` backend in process, beside LiteRT's own Interpreter at its best thread count.

python benchmarks/litert_overhead.py MODEL.tflite... --output results.json
"""

import json
from pathlib import Path

import typer
from measuring import THREAD_COUNTS, error_of, litert_cpu, median_milliseconds, show

import nndriver
from nndriver.cli.files import random_inputs


def compare(device, path):
    prepared = device.prepare(nndriver.Model.load(path))
    inputs = random_inputs(prepared.inputs)
    runs = {"ours": prepared.execute} | {n: litert_cpu(path, n) for n in THREAD_COUNTS}
    if not error_of(prepared.execute(inputs), runs[1](inputs)) <= 1e-4:
        raise SystemExit(f"{path.name}: the output is wrong")
    medians = median_milliseconds(runs, inputs)
    best = min(THREAD_COUNTS, key=medians.get)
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
