"""Seconds from a decoder's file to its first token, with default settings, beside LiteRT.

    python benchmarks/first_token.py DECODER.tflite

Each is a new process that calls every signature once. Ours includes opening the device.
Cold, the GPU driver's own cache is empty too. Memory is the host's, as a multiple of the file.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import typer
from litert_overhead import describe, through_device, through_litert, time_loading
from measuring import show
from worker import Worker

_LIMIT_SECONDS = 120


def main(path: Path, threads: int = typer.Option(4, help="LiteRT's.")):
    signatures, rows = describe(path), []
    ours = partial(through_device, feedback=True, compute=None)
    litert = partial(through_litert, threads=threads)
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: f"{folder}/{name}" for name in ("NNDRIVER_CACHE_DIR", "CUDA_CACHE_PATH")}
        for way, load in (("LiteRT", litert), ("cold", ours), ("warm", ours)):
            with Worker(_LIMIT_SECONDS, caches) as worker:
                seconds, _, memory = worker.call(
                    time_loading, load, path, signatures, time.perf_counter
                )
            times = seconds / rows[0]["seconds"] if rows else 1.0
            rows.append({"way": way, "seconds": seconds, "times": times, "memory": memory})
    show(rows)


if __name__ == "__main__":
    typer.run(main)
