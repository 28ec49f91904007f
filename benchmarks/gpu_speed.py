"""nndriver beside its peers, in one run.

    python benchmarks/gpu_speed.py FOLDER --tuning DIR --output results.json
    python benchmarks/gpu_speed.py MODEL.tflite... --section speed --image photo.png

Models are timed in process, host array to host array, in alternating rounds, and only after their
outputs have been checked. A row that fails is reported, and the rest go on. The exit status is 1 if
an output was wrong, and 2 if a row failed otherwise.
"""

import json
import os
import re
import statistics
import tempfile
import time
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from measuring import cell, show
from sections import bandwidth, defaults, memory, prepare, pytorch, speed
from sections.common import Settings, WrongOutput
from suite import SPEED_MODELS
from worker import Worker

import nndriver

FORMAT_VERSION = 1
SECTIONS = {
    "prepare": prepare.rows,
    "speed": speed.rows,
    "pytorch": pytorch.rows,
    "defaults": defaults.rows,
    "defaults-no-gpu": defaults.rows_without_gpu,
    "memory": memory.rows,
    "bandwidth": bandwidth.rows,
}


def files_in(paths, names=None):
    """`names` chooses among a folder's files, and not among those that are given one by one."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif names:
            files += [each for name in names if (each := path / f"{name}.tflite").exists()]
        else:
            files += sorted(path.glob("*.tflite"))
    return files


def describe_machine(compute):
    return {
        "device": nndriver.open(compute).get_capabilities().backends[0].device,
        "cores": len(os.sched_getaffinity(0)),
        "litert": version("ai-edge-litert"),
    }


def measured(name, measure):
    start = time.perf_counter()
    try:
        row = measure()
    except WrongOutput as error:
        row = {"wrong": str(error)}
    except Exception as error:
        traceback.print_exc()
        row = {"failed": f"{type(error).__name__}: {error}"}
    figures = ", ".join(f"{key} {cell(value)}" for key, value in row.items() if value is not None)
    print(f"{name} [{time.perf_counter() - start:.0f} s]: {figures}", flush=True)
    return {"name": name, **row}


def summarise(results):
    for section, rows in results["sections"].items():
        print(f"\n{section}")
        show(rows)
        if section == "speed" and (speedups := [r["speedup"] for r in rows if "speedup" in r]):
            mean = statistics.geometric_mean(speedups)
            print(f"geometric mean of {len(speedups)} models: {mean:.2f}x LiteRT's best")
    every_row = [row for rows in results["sections"].values() for row in rows]
    wrong, failed = (sum(key in row for row in every_row) for key in ("wrong", "failed"))
    print(f"\n{results['device']}: {len(every_row)} rows, {wrong} wrong, {failed} failed")
    return 1 if wrong else 2 if failed else 0


def main(
    paths: Annotated[
        list[Path], typer.Argument(exists=True, help="Files, or a folder with a manifest.")
    ],
    section: Annotated[
        list[str] | None, typer.Option("--section", "-s", help=", ".join(SECTIONS))
    ] = None,
    only: Annotated[str, typer.Option(help="A pattern for the names of rows.")] = "",
    tuning: Annotated[Path | None, typer.Option(exists=True, help="Tuning files.")] = None,
    output: Path | None = None,
    image: Annotated[Path | None, typer.Option(exists=True)] = None,
    batch: Annotated[list[int] | None, typer.Option(show_default="1 and 32")] = None,
    compute: str = "opencl,litert",
    scratch: Annotated[Path | None, typer.Option(help="Keeps binaries for a later run.")] = None,
    bandwidth_mib: int = 1024,
    row_seconds: Annotated[float, typer.Option(help="When to give up on a row.")] = 120,
):
    if unknown := set(section or ()) - SECTIONS.keys():
        raise typer.BadParameter(f"no section {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = scratch or Path(temporary)
        scratch.mkdir(parents=True, exist_ok=True)
        settings = Settings(
            files_in(paths),
            files_in(paths, SPEED_MODELS),
            image,
            compute,
            tuning,
            scratch,
            batch or [1, 32],
            bandwidth_mib,
            row_seconds,
        )
        with Worker(row_seconds) as worker:
            machine = worker.call(describe_machine, compute)
        results = {"format_version": FORMAT_VERSION, **machine, "tuned": bool(tuning)}
        results["sections"] = {}
        for title in section or SECTIONS:
            for name, measure in SECTIONS[title](settings):
                if re.search(only, name):
                    results["sections"].setdefault(title, []).append(measured(name, measure))
                    if output:
                        output.write_text(json.dumps(results, indent=1))
    raise typer.Exit(summarise(results))


if __name__ == "__main__":
    typer.run(main)
