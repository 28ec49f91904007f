"""How long a client goes without answers when the worker is killed under it.

python benchmarks/restart.py MODEL.tflite --compute opencl
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import typer
from measuring import error_of, show

import nndriver
from nndriver.cli.files import random_inputs

_LOAD_SECONDS = 0.3


def survive_a_kill(service, prepared, inputs, expected):
    (worker,) = psutil.Process(service.pid).children()
    # From another process, since a thread here would get its turn only between runs.
    killer = subprocess.Popen(["sh", "-c", f"sleep {_LOAD_SECONDS}; kill -9 {worker.pid}"])
    last, gap, failures, error, is_over = time.perf_counter(), 0.0, 0, 0.0, False
    while not is_over:
        is_over = not worker.is_running()
        try:
            error = max(error, error_of(prepared.execute(inputs), expected))
        except nndriver.DriverError as failure:
            if failure.status is not nndriver.ErrorStatus.DEVICE_UNAVAILABLE or failures > 3:
                raise
            failures, is_over = failures + 1, False
            continue
        now = time.perf_counter()
        last, gap = now, max(gap, now - last)
    killer.wait()
    return gap, failures, error


def main(model: Path, compute: str = "opencl", kills: int = 5):
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        address = f"unix:{folder}/nn.sock"
        options = ["--listen", address, "--compute", compute, "--store", f"{folder}/store"]
        command = [sys.executable, "-m", "nndriver", "serve", *options]
        service = cleanup.enter_context(subprocess.Popen(command))
        cleanup.callback(service.terminate)
        device = cleanup.enter_context(nndriver.connect(address, 60))
        prepared = device.prepare(nndriver.Model.load(model))
        inputs = random_inputs(prepared.inputs)
        expected = prepared.execute(inputs)
        results = [survive_a_kill(service, prepared, inputs, expected) for _ in range(kills)]
    gaps, failures, errors = zip(*results, strict=True)
    row = {"kills": kills, "median_s": statistics.median(gaps), "longest_s": max(gaps)}
    show([row | {"failed_calls": sum(failures), "error": max(errors)}])


if __name__ == "__main__":
    typer.run(main)
