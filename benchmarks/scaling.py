"""How CPU time and memory grow at ten times the operations, the weights or the input.

python benchmarks/scaling.py --compute litert
python benchmarks/scaling.py --compute opencl --size 200 --repeats 1
"""

import ctypes
import gc
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from google.protobuf import json_format
from graph_shapes import SHAPES, as_operation_list
from rich.console import Console
from rich.table import Table

import nndriver
from nndriver.server.server import Server
from nndriver.transport.address import Address

STAGES = ("load", "support", "prepare", "execute")
FORMATS, PLACES = ("tflite", "json"), ("in process", "served")
FACTOR, MOST_GROWTH = 10, 12
# Less than these is noise, so the smaller model counts as taking at least this much.
LEAST_SECONDS, LEAST_BYTES = 1e-3, 2**22
_WARMING_SIZE, _RUNS = 12, 5
_M_MMAP_THRESHOLD = -3


def write_files(folder, shape, size):
    (folder / f"{shape}-{size}.tflite").write_bytes(content := SHAPES[shape](size))
    message = as_operation_list(nndriver.Model.from_tflite(content))
    (folder / f"{shape}-{size}.json").write_text(json_format.MessageToJson(message, indent=None))


def measure(folder, compute, shape, suffix, place, size):
    """Each stage's seconds, and the growth of the peak memory. A service is in this process too."""
    with ExitStack() as held:
        device = held.enter_context(nndriver.open(compute))
        if place == "served":
            server = Server(device, Address.parse(f"unix:{folder}/{os.getpid()}.sock"))
            device = held.enter_context(nndriver.connect(str(held.enter_context(server).address)))
        _through_stages(device, folder / f"{shape}-{_WARMING_SIZE}.{suffix}")
        before = forget_the_peak()
        return *_through_stages(device, folder / f"{shape}-{size}.{suffix}"), peak_bytes() - before


def _through_stages(device, path):
    load, model = timed(nndriver.Model.load, path)
    support, _ = timed(device.get_supported_operations, model)
    prepare, prepared = timed(device.prepare, model)
    inputs = [np.ones(each.shape, each.dtype) for each in prepared.inputs]
    return load, support, prepare, min(timed(prepared.execute, inputs)[0] for _ in range(_RUNS))


def timed(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def forget_the_peak():
    """Gives the memory in use. What warming has freed would otherwise hide a small model."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):  # Not every kernel has it.
        Path("/proc/self/clear_refs").write_text("5")
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main(
    compute: str = "litert",
    size: Annotated[int, typer.Option(help="The operations of the smaller model.")] = 1000,
    shapes: Annotated[list[str] | None, typer.Option("--shape", help=", ".join(SHAPES))] = None,
    repeats: Annotated[int, typer.Option(help="The least of these counts.")] = 3,
    collect: Annotated[bool, typer.Option(help="Leave Python's garbage collector on.")] = True,
    jobs: int = max(len(os.sched_getaffinity(0)) - 2, 1),
):
    # Idle threads that spin would count as work, and a cache would hide the planning.
    os.environ.update(NNDRIVER_CPU_THREADS="1", NNDRIVER_CACHE_DIR="")
    # By default malloc reuses blocks under 32 MiB and maps larger ones anew. That is a step in
    # cost between the two sizes and not growth.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
    if not collect:
        gc.disable()
    rows, sizes = [*product(shapes or SHAPES, FORMATS, PLACES)], (size, FACTOR * size)
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name, context.Pool(jobs, maxtasksperchild=1) as fresh:
        files = product([Path(name)], shapes or SHAPES, (_WARMING_SIZE, *sizes))
        fresh.starmap(write_files, files, 1)
        calls = [(Path(name), compute, *row, each) for row in rows for each in sizes] * repeats
        figures = np.reshape(fresh.starmap(measure, calls, 1), (repeats, len(rows), 2, -1)).min(0)
    growth = figures[:, 1] / np.maximum(figures[:, 0], [LEAST_SECONDS] * 4 + [LEAST_BYTES])
    table = Table("model", "format", "where", *(f"{each}, ms" for each in STAGES), "memory, MB")
    for row, (small, large), times in zip(
        rows, figures * ([1e3] * 4 + [1e-6]), growth, strict=True
    ):
        cells = zip(small, large, times, strict=True)
        table.add_row(*row, *(f"{a:.1f} to {b:.1f}: {n:.1f}x" for a, b, n in cells))
    Console(width=190).print(table)
    over = np.count_nonzero(growth > MOST_GROWTH)
    print(
        f"The most growth is {growth.max():.1f}x. {over} of {growth.size} are over {MOST_GROWTH}x."
    )
    sys.exit(bool(over))


if __name__ == "__main__":
    typer.run(main)
