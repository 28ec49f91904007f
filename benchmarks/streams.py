"""The tokens a second of many streams that decode at once, against one stream's.

python benchmarks/streams.py DECODER.tflite --streams 16

The streams are client processes of a service, and then threads of this process. In both places,
one thread also drives them all with `execute_steps`. Each stream has tokens of its own. At the end
all start afresh together, and each compares its logits with those that it got alone.
"""

import multiprocessing
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import typer
from batching import Service, ask_all
from measuring import error_of, show

import nndriver

_POSITIONS, _TOKENS = 32, 1000


def prepare(device, path):
    model = nndriver.Model.load(path, signature="decode")
    return device.prepare(model, feedback=True, outputs=["logits"])


def steps_of(seed):
    tokens = np.random.default_rng(seed).integers(0, _TOKENS, (_POSITIONS, 1, 1), np.int32)
    return [[token, np.int32([position])] for position, token in enumerate(tokens)]


def decode(link, prepared, seeds):
    """Drives a stream for each seed. An order says how many of them are to run, and when."""
    steps = {prepared.stream(): steps_of(seed) for seed in seeds}
    streams = [*steps]
    rounds = [{each: steps[each][at] for each in streams} for at in range(_POSITIONS)]

    def alone(position):
        return {streams[0]: streams[0].execute(steps[streams[0]][position])}

    def together(position):
        return prepared.execute_steps(rounds[position])

    link.recv()
    expected = {each: [*map(each.execute, steps[each])] for each in streams}
    link.send(None)
    while order := link.recv():
        most, start, end = order
        step = together if min(most, len(streams)) > 1 else alone
        time.sleep(max(start - time.monotonic(), 0))
        count = tokens = 0
        while not count or time.monotonic() < end:
            tokens += len([logits for (logits,) in step(count % _POSITIONS).values()])
            count += 1
        link.send((tokens, time.monotonic()))
    for each in streams:
        each.reset()
    results = map(together if len(streams) > 1 else alone, range(_POSITIONS))
    link.send(max(error_of(x[y], expected[y][at]) for at, x in enumerate(results) for y in streams))


def client(link, path, seeds):
    with nndriver.connect(link.recv(), 60) as device:
        decode(link, prepare(device, path), seeds)


def load(links, streams, seconds):
    start = time.monotonic() + 0.05
    counts, ends = zip(*ask_all(links[:streams], (streams, start, start + seconds)), strict=True)
    return sum(counts) / (max(ends) - start)


def measure(links, streams, warm_seconds, batched):
    """`batched` gives how many steps there have been, and in how many runs."""
    for link in links:
        ask_all([link], True)
    alone = np.median([load(links, 1, 1) for _ in range(3)])
    warming = [load(links, streams, 1) for _ in range(warm_seconds)]
    before = batched()
    rates = [load(links, streams, 1) for _ in range(3)]
    steps, runs = batched() - before
    print("each second:", *map(round, warming + rates))
    together, error = np.median(rates), max(ask_all(links, None))
    figures = {"one": round(alone), "together": round(together), "times": together / alone}
    return figures | {"mean_batch": steps / max(runs, 1), "error": error}


def count_batches(device):
    sizes = Counter()

    def observe(request, _):
        sizes[request.batch_size] += 1

    device.scheduler.observer = observe
    return lambda: np.array([sizes.total(), sizes.total() - sizes[0]])


def main(
    path: Path,
    streams: int = 16,
    compute: str = "opencl",
    warm_seconds: int = typer.Option(20, help="Under load, while the batch compiles."),
):
    # The seeds of each thread or process. The second way finds its batch compiled.
    ways = {
        "one each": ([[seed] for seed in range(streams)], warm_seconds),
        "one for all": ([range(streams)], min(warm_seconds, 2)),
    }
    rows = []
    with ExitStack() as cleanup:
        links = {way: [] for way in ways}
        for way, (drivers, _) in ways.items():  # Forked now, before this process uses OpenCL.
            for seeds in drivers:
                link, theirs = multiprocessing.Pipe()
                context = multiprocessing.get_context("fork")
                (process := context.Process(None, client, args=[theirs, path, seeds])).start()
                cleanup.callback(process.kill)
                links[way].append(link)
        service = Service(cleanup, compute, [], 1, "--max-batch", "32")
        service.wait_until_ready()
        keeper = cleanup.enter_context(nndriver.connect(service.address, 60))
        cleanup.enter_context(prepare(keeper, path))  # With it, its batch stays.
        for way, (_, seconds) in ways.items():
            for link in links[way]:
                link.send(service.address)
            measured = measure(links[way], streams, seconds, service.batched)
            rows.append({"path": "service", "threads": way} | measured)
    with nndriver.open(compute, max_batch=32) as device:
        prepared, batched = prepare(device, path), count_batches(device)
        for way, (drivers, seconds) in ways.items():
            links, theirs = zip(*(multiprocessing.Pipe() for _ in drivers), strict=True)
            for seeds, link in zip(drivers, theirs, strict=True):
                threading.Thread(None, decode, args=[link, prepared, seeds], daemon=True).start()
            measured = measure(links, streams, seconds, batched)
            rows.append({"path": "in process", "threads": way} | measured)
    show(rows)


if __name__ == "__main__":
    typer.run(main)
