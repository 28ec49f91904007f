"""Times many tilings of many layers on a GPU, and fits the model that picks the default.

    python benchmarks/fit_tiling.py measure timings.jsonl SOURCE... --seconds 120
    python benchmarks/fit_tiling.py fit timings.jsonl...

A source is as `sources.py` describes.
`fit` prints the coefficients for `nndriver_opencl/kernels/tiling/cost.py`.
"""

import json
import multiprocessing
import os
import time
from collections import defaultdict
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import typer
from sources import load_source

from nndriver.backend.discovery import start_backends
from nndriver.tools.tuning import planned_graphs
from nndriver_opencl.kernels.tiling.cost import coefficients, workload_terms
from nndriver_opencl.kernels.tiling.layouts import Layout, Operands, Product, Tiling
from nndriver_opencl.planning.schedule import schedule
from nndriver_opencl.targets.hardware import Hardware
from nndriver_opencl.tuning.tuner import candidate_tilings, time_tilings

_RIDGE = 0.1

app = typer.Typer(add_completion=False)


def device_and_graph(source):
    """The largest graph that preparing the source gives to `opencl`."""
    model, half = load_source(source)
    backends = start_backends("opencl,litert")
    graphs = (
        g for owner, g in planned_graphs(model, backends, half) if owner is backends["opencl"]
    )
    return backends["opencl"].opencl, max(graphs, key=lambda graph: len(graph.nodes))


def measure_until(deadline, source, output):
    device, graph = device_and_graph(source)
    device.compiler.workers.most = 0  # The other sources keep the cores busy.
    layers = {
        kernel.layout.shape: candidate_tilings(
            kernel.layout.shape, kernel.target.hardware, seed=os.getpid()
        )
        for kernel in schedule(graph, device.hardware).kernels
        if kernel.layout
    }
    while True:
        candidates = {shape: [t] for shape, each in layers.items() if (t := next(each, None))}
        if time.time() > deadline or not candidates:
            return
        rows = [
            json.dumps([*map(astuple, (device.hardware, shape, tiling)), nanoseconds]) + "\n"
            for shape, times in time_tilings(device, graph, candidates, lambda *_: None).items()
            for tiling, nanoseconds in times.items()
        ]
        with output.open("a") as lines:
            lines.write("".join(rows))


@app.command()
def measure(output: Path, sources: list[str], seconds: float = 120):
    """A process for each source. They spend nearly all their time building, and so rarely meet."""
    context, deadline = multiprocessing.get_context("spawn"), time.time() + seconds
    processes = [context.Process(target=measure_until, args=(deadline, s, output)) for s in sources]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def read_timings(file):
    """For each product, a row for each tiling: its terms, then its time."""
    layers = defaultdict(dict)
    for line in file.read_text().splitlines():
        hardware, shape, tiling, nanoseconds = json.loads(line)
        shape = Product(*shape[:3], Operands(shape[3]), *shape[4:])
        hardware = replace(Hardware(*hardware), persistent=shape.persistent)
        terms = workload_terms(Layout(shape, Tiling(*tiling), hardware), hardware)
        layers[shape][*tiling] = [*terms, nanoseconds]
    return {shape: np.array(list(rows.values())) for shape, rows in layers.items()}


def fitted(tables, current):
    """Weighted least squares, with no negative coefficient and a free offset per layer.

    A ridge holds them near the current ones, since only tilings that look good to those are timed.
    """
    centred = []
    for table in tables:
        # Telling the fast ones apart matters most, and somewhat more in a slow layer.
        weights = table[:, -1].min() ** 1.5 / table[:, -1] ** 2
        centred.append((table - np.average(table, 0, weights**2)) * weights[:, None])
    system = np.concatenate(centred)
    gram, target = system[:, :-1].T @ system[:, :-1], system[:, :-1].T @ system[:, -1]
    ridge = _RIDGE * np.diag(gram)
    gram, target, found = gram + np.diag(ridge), target + ridge * current, np.array(current, float)
    for _ in range(3000):
        for i in np.flatnonzero(np.diag(gram) > 1e-20):
            found[i] = max(found[i] + (target[i] - gram[i] @ found) / gram[i, i], 0)
    return tuple(float(f"{each:.3g}") for each in found)


@app.command()
def fit(files: list[Path]):
    layers = [each for file in files for each in read_timings(file).items()]
    for name, persistent in (("LAUNCHED", False), ("PERSISTENT", True)):
        own = [(shape, table) for shape, table in layers if shape.persistent == persistent]
        if not own:
            continue
        tables = [table for _, table in own if len(table) > 2]
        print(f"# {sum(map(len, tables))} timings of {len(tables)} layers")
        current = coefficients(own[0][0])
        new = fitted(tables, current)
        for label, each in (("current", current), ("fitted", new)):
            loss = [t[np.argmin(t[:, :-1] @ each), -1] / t[:, -1].min() for t in tables]
            print(f"# {label}: takes {np.mean(loss):.3f}x the best, {max(loss):.2f}x at worst")
        print(f"{name}_NANOSECONDS = {new}")


if __name__ == "__main__":
    app()
