"""The `litert` backend in process, beside LiteRT's own Interpreter at its best thread count.

python benchmarks/litert_overhead.py MODEL.tflite... --output results.json
"""

import json
from pathlib import Path

import typer
from litert_peer import litert_cpu, quickest_on_cpu
from measuring import error_of, median_milliseconds, show

import nndriver
from nndriver.cli.files import random_inputs


def compare(device, path):
    prepared = device.prepare(nndriver.Model.load(path))
    inputs = random_inputs(prepared.inputs)
    if not error_of(prepared.execute(inputs), litert_cpu(path)(inputs)) <= 1e-4:
        raise SystemExit(f"{path.name}: the output is wrong")
    peers = quickest_on_cpu(path, inputs)
    medians = median_milliseconds({"ours": prepared.execute} | peers, inputs)
    best = min(peers, key=medians.get)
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
