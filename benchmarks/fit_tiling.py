"""Times many tilings of many convolutions on a GPU, and fits the model that picks the default.

    python benchmarks/fit_tiling.py measure timings.jsonl MODEL.tflite... --seconds 120
    python benchmarks/fit_tiling.py fit timings.jsonl...

`fit` prints the coefficients for `nndriver_opencl/codegen/tiling.py`.
"""

import json
import multiprocessing
import os
import time
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pyopencl as cl
import typer

import nndriver
from nndriver.graph.ir import Graph, Node, Quantization, Tensor
from nndriver.graph.lowering import Lowering
from nndriver.graph.passes import simplify
from nndriver.graph.validation import validate
from nndriver.operators.attributes import Window
from nndriver_opencl.codegen import tiling as tilings
from nndriver_opencl.codegen import writer_for
from nndriver_opencl.codegen.convolution import convolution_kernel, product_of
from nndriver_opencl.codegen.tiling import Product, Tiling, legal_tilings, workload_terms
from nndriver_opencl.device import find_device
from nndriver_opencl.fusion import fuse
from nndriver_opencl.hardware import Hardware
from nndriver_opencl.schedule import lay_out
from nndriver_opencl.workload import bind_kernels, upload_constants

DELAY = """__kernel void delay(__global float* x)
{
    float value = x[0];
    for (int i = 0; i < 400000; ++i) value = value * 0.999f + 0.001f;
    x[0] = value;
}"""

app = typer.Typer(add_completion=False)


def graph_of(path):
    valid = validate(nndriver.Model.load(path))
    facts = valid.constants()
    facts.shapes.update(
        {i: valid.subgraph.operands[i].default_shape for i in valid.subgraph.inputs}
    )
    resolutions = valid.propagate(facts)
    lowering = Lowering(valid, facts)
    nodes = [node for each in enumerate(resolutions) for node in lowering.nodes(*each)]
    inputs, outputs = (
        tuple(lowering.tensors[index] for index in indexes)
        for indexes in (valid.subgraph.inputs, valid.subgraph.outputs)
    )
    return simplify(Graph(inputs, tuple(nodes), outputs))


def random_graph(seed):
    """A layer unlike those of the given models: larger, batched or with a wider filter."""
    random = np.random.default_rng(seed)
    side, size = int(random.choice([7, 14, 28, 56])), int(random.choice([1, 1, 3]))
    depth, channels = (int(random.choice([2, 4, 8, 16]) * 448 // side) for _ in range(2))
    batch, quantized = int(random.choice([1, 1, 4, 16])), random.random() < 0.4
    dtype, steps = (np.int8, Quantization((0.05,))) if quantized else (np.float32, None)

    def tensor(shape, kind=dtype, constant=False):
        data = random.integers(-9, 9, shape).astype(kind) if constant else None
        return Tensor(np.dtype(kind), shape, steps if kind is dtype else None, data)

    image, output = tensor((batch, side, side, depth)), tensor((batch, side, side, channels))
    weights = tensor((channels, size, size, depth), constant=True)
    bias = tensor((channels,), np.int32 if quantized else dtype, constant=True)
    window = Window((size, size), before=(size // 2, size // 2))
    return Graph((image,), (Node("CONV_2D", (image, weights, bias), (output,), window),), (output,))


def distinct_layers(graphs, hardware):
    return {
        product_of(writer_for(group, hardware), group.anchor): group
        for graph in graphs
        for group in fuse(graph)
        if group.anchor and group.anchor.op in ("CONV_2D", "FULLY_CONNECTED")
    }


def time_tiling(device, group, tiling, alone):
    """Launches wait behind a slow kernel, so that the host's pace is not what is measured."""
    kernel = convolution_kernel(writer_for(group, device.hardware), group.anchor, tiling)
    inputs = tuple(t for t in kernel.arguments if t.data is None and t is not group.output)
    plan, built = (
        lay_out([kernel], {}, inputs, (group.output,)),
        device.programs([kernel.source, DELAY]),
    )
    profiling = cl.command_queue_properties.PROFILING_ENABLE
    with alone:
        queue = cl.CommandQueue(device.context, properties=profiling)
        ones = np.ones(plan.arena_size // 4 + 1, np.float32)
        arena = cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=ones)
        constants = upload_constants(device.context, plan)
        (launch,) = bind_kernels(plan, [built[kernel.source]], arena, constants)
        delay = cl.Kernel(built[DELAY], "delay")
        delay.set_arg(0, arena)
        cl.enqueue_nd_range_kernel(queue, *launch).wait()
        cl.enqueue_nd_range_kernel(queue, delay, (1,), (1,))
        events = [cl.enqueue_nd_range_kernel(queue, *launch) for _ in range(12)]
        queue.finish()
    return float(np.median(np.diff([event.profile.end for event in events])))


def measure_until(deadline, worker, workers, models, random_layers, alone, output):
    device, random = find_device(), np.random.default_rng()
    graphs = [*map(graph_of, models), *map(random_graph, range(random_layers))]
    layers = list(distinct_layers(graphs, device.hardware).items())[worker::workers]
    options = {shape: list(legal_tilings(shape, device.hardware)) for shape, _ in layers}
    terms = {
        shape: np.array([workload_terms(shape, each, device.hardware) for each in options[shape]])
        for shape in options
    }
    tried = set()
    for turn in range(10_000):
        for shape, group in layers:
            if time.time() > deadline:
                return
            # The best untried tiling under a shaken model: the default at first, then its rivals.
            shake = np.exp(random.normal(0, 1.0 if turn else 0, terms[shape].shape[1]))
            estimates = terms[shape] @ (np.array(tilings.NANOSECONDS) * shake)
            estimates *= np.exp(random.normal(0, 0.15 if turn else 0, len(estimates)))
            ranked = (options[shape][index] for index in np.argsort(estimates))
            if tiling := next((each for each in ranked if (shape, each) not in tried), None):
                tried.add((shape, tiling))
                row = [astuple(each) for each in (device.hardware, shape, tiling)]
                row.append(time_tiling(device, group, tiling, alone))
                with alone, output.open("a") as lines:
                    print(json.dumps(row), file=lines)


@app.command()
def measure(output: Path, models: list[Path], seconds: float = 120, random_layers: int = 24):
    """Builds in parallel and times one kernel at a time."""
    context, workers = multiprocessing.get_context("spawn"), len(os.sched_getaffinity(0))
    shared = (workers, models, random_layers, context.Lock(), output)
    processes = [
        context.Process(target=measure_until, args=(time.time() + seconds, worker, *shared))
        for worker in range(workers)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


@app.command()
def fit(files: list[Path]):
    """Least squares on relative error, with no negative coefficient and a free offset per layer."""
    layers = defaultdict(list)
    for line in (line for file in files for line in file.read_text().splitlines()):
        hardware, shape, tiling, nanoseconds = json.loads(line)
        terms = workload_terms(Product(*shape), Tiling(*tiling), Hardware(*hardware))
        layers[tuple(shape)].append([*terms, nanoseconds])
    tables = [np.array(rows) for rows in layers.values()]
    centred = []
    for table in tables:
        weights = (
            table[:, -1].min() / table[:, -1] ** 2
        )  # Telling the fast ones apart matters most.
        centred.append((table - np.average(table, 0, weights**2)) * weights[:, None])
    system = np.concatenate(centred)
    gram, target = system[:, :-1].T @ system[:, :-1], system[:, :-1].T @ system[:, -1]
    fitted = np.zeros(len(target))
    for _ in range(3000):
        for i in np.flatnonzero(np.diag(gram)):
            fitted[i] = max(fitted[i] + (target[i] - gram[i] @ fitted) / gram[i, i], 0)
    print(f"{len(system)} timings of {len(tables)} layers")
    for name, coefficients in (("current", tilings.NANOSECONDS), ("fitted", fitted)):
        loss = [t[np.argmin(t[:, :-1] @ coefficients), -1] / t[:, -1].min() for t in tables]
        print(f"{name}: its choice takes {np.mean(loss):.3f}x the best, at worst {max(loss):.2f}x")
    print("NANOSECONDS =", tuple(float(f"{each:.3g}") for each in fitted))


if __name__ == "__main__":
    app()
