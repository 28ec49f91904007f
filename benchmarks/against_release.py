"""This tree beside an earlier one, in alternating rounds and through the public interface alone.

    mkdir /tmp/release && git archive a0819b4 | tar -x -C /tmp/release
    python benchmarks/against_release.py /tmp/release MODEL.tflite... --served MODEL.tflite

Each tree has its own processes: one for runs in process, a service, and that service's clients.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from measuring import error_of, show

_ROUNDS, _LATENCY_SECONDS, _LOAD_SECONDS = 9, 0.05, 0.5


def paths_of(tree):
    return [str(tree / "driver"), str(tree / "backends")]


def open_way(path, way, compute, address, seed):
    """A function that runs the model, and inputs for it."""
    import nndriver  # Only now, from the tree at the front of sys.path.

    if way == "in process":
        device = _devices.get(compute) or _devices.setdefault(compute, nndriver.open(compute))
    else:
        device = nndriver.connect(address, 120, shared_memory=way != "gRPC")
    prepared, random = device.prepare(nndriver.Model.load(path)), np.random.default_rng(seed)
    inputs = [
        random.uniform(0, 1 if x.dtype.kind == "f" else 127, np.abs(x.shape)).astype(x.dtype)
        for x in prepared.inputs
    ]
    return prepared.burst().execute if way == "burst" else prepared.execute, inputs


_devices = {}


def runner(link, tree, seed):
    sys.path[:0] = paths_of(tree)
    while order := link.recv():
        if order[0] == "open":
            run, inputs = open_way(*order[1:], seed)
            link.send(expected := run(inputs))
            continue
        start, end = order[1:]
        time.sleep(max(start - time.monotonic(), 0))
        times, results = [], []
        while (before := time.monotonic()) < end or not times:
            outputs = run(inputs)
            times.append(time.monotonic() - before)
            if len(results) < 200:
                results.append(outputs)
        error = max(error_of(each, expected) for each in results)
        link.send((len(times), statistics.median(times), error))


class Side:
    def __init__(self, tree, compute, clients, cleanup):
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        self.address, self.compute, self.links = f"unix:{folder}/nn.sock", compute, []
        for seed in range(clients):
            link, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(
                None, runner, args=[theirs, tree, seed]
            )
            process.start()
            theirs.close()
            cleanup.callback(process.kill)
            self.links.append(link)
        command = [sys.executable, "-m", "nndriver", "serve", "-c", compute, "--store", ""]
        paths = os.pathsep.join([*paths_of(tree), os.environ.get("PYTHONPATH", "")])
        service = subprocess.Popen(
            [*command, "--listen", self.address, "-n", Path(folder).name],
            env=os.environ | {"PYTHONPATH": paths},
        )
        cleanup.callback(cleanup.enter_context(service).terminate)

    def ask(self, clients, *order):
        for link in self.links[:clients]:
            link.send(order)
        return [link.recv() for link in self.links[:clients]]

    def measure(self, clients, seconds):
        """Requests a second, the median time of one, and the largest error."""
        start = time.monotonic() + 0.03
        counts, medians, errors = zip(
            *self.ask(clients, "run", start, start + seconds), strict=True
        )
        return sum(counts) / seconds, statistics.median(medians), max(errors)


def compare(sides, path, way, clients=1, warm_seconds=0):
    first = [x.ask(clients, "open", path, way, x.compute, x.address)[0] for x in sides]
    for side in sides:
        side.measure(clients, warm_seconds or _LATENCY_SECONDS)
    seconds = _LATENCY_SECONDS if clients == 1 else _LOAD_SECONDS
    rounds = np.array([[x.measure(clients, seconds) for x in sides] for _ in range(_ROUNDS)])
    (then, now), unit = np.median(rounds[..., 0], axis=0), "requests/s"
    if clients == 1:
        (then, now), unit = np.median(rounds[..., 1], axis=0) * 1e6, "µs"
    row = {"model": path.stem, "way": way, "clients": clients, "unit": unit}
    row |= {"release": round(then, 1), "now": round(now, 1)}
    row |= {"speed-up": then / now if clients == 1 else now / then}
    row |= {"difference": max(error_of(*first), rounds[..., 2].max())}
    print(*row.values(), file=sys.stderr)
    return row


def main(
    release: Path,
    models: Annotated[list[Path] | None, typer.Argument(help="To run in process.")] = None,
    served: Annotated[list[Path] | None, typer.Option(help="To run by one client.")] = None,
    loaded: Annotated[list[Path] | None, typer.Option(help="To run by many clients.")] = None,
    clients: Annotated[list[int] | None, typer.Option(show_default="32")] = None,
    compute: str = "opencl",
    warm_seconds: Annotated[int, typer.Option(help="Under load, while batches compile.")] = 12,
):
    clients = clients or [32]
    with ExitStack() as cleanup:
        trees, most = (release, Path(__file__).parents[1]), max(clients) if loaded else 1
        sides = [Side(tree.resolve(), compute, most, cleanup) for tree in trees]
        rows = [compare(sides, path, "in process") for path in models or ()]
        rows += [
            compare(sides, x, way) for x in served or () for way in ("burst", "execute", "gRPC")
        ]
        for path in loaded or ():
            for count in sorted(clients, reverse=True):
                warm = warm_seconds if count == most else 1
                rows.append(compare(sides, path, "execute", count, warm))
    show(rows)


if __name__ == "__main__":
    typer.run(main)
