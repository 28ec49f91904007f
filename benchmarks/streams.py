"""The tokens a second of many streams that decode at once, against one stream's.

python benchmarks/streams.py DECODER.tflite --streams 16

The streams are threads of this process, and then client processes of a service. Each has tokens of
its own. At the end all start afresh together, and each compares its logits with those that it got
alone.
"""

import multiprocessing
import threading
import time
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


def decode(link, stream, seed):
    tokens = np.random.default_rng(seed).integers(0, _TOKENS, (_POSITIONS, 1, 1), np.int32)
    steps = [[token, np.int32([position])] for position, token in enumerate(tokens)]
    link.recv()
    expected = [*map(stream.execute, steps)]
    link.send(None)
    while order := link.recv():
        start, end = order
        time.sleep(max(start - time.monotonic(), 0))
        count = 0
        while not count or time.monotonic() < end:
            stream.execute(steps[count % _POSITIONS])
            count += 1
        link.send((count, time.monotonic()))
    stream.reset()
    link.send(max(map(error_of, [*map(stream.execute, steps)], expected)))


def client(link, path, seed):
    with nndriver.connect(link.recv(), 60) as device:
        decode(link, prepare(device, path).stream(), seed)


def load(links, seconds):
    start = time.monotonic() + 0.05
    counts, ends = zip(*ask_all(links, (start, start + seconds)), strict=True)
    return sum(counts) / (max(ends) - start)


def measure(links, warm_seconds):
    for link in links:
        ask_all([link], True)
    alone = np.median([load(links[:1], 1) for _ in range(3)])
    rates = [load(links, 1) for _ in range(warm_seconds + 3)]
    print("each second:", *map(round, rates))
    together, errors = np.median(rates[-3:]), ask_all(links, None)
    return {"one": alone, "together": together, "times": together / alone, "error": max(errors)}


def main(
    path: Path,
    streams: int = 16,
    compute: str = "opencl",
    warm_seconds: int = typer.Option(20, help="Under load, while the batch compiles."),
):
    with ExitStack() as cleanup:
        links, theirs = zip(*(multiprocessing.Pipe() for _ in range(streams)), strict=True)
        for seed, link in enumerate(theirs):  # Forked now, before this process uses OpenCL.
            context = multiprocessing.get_context("fork")
            (process := context.Process(None, client, args=[link, path, seed])).start()
            cleanup.callback(process.kill)
        service = Service(cleanup, compute, [], 1, "--max-batch", "32")
        service.wait_until_ready()
        for link in links:
            link.send(service.address)
        rows = [{"path": "service"} | measure(links, warm_seconds)]
    with nndriver.open(compute, max_batch=32) as device:
        prepared = prepare(device, path)
        links, theirs = zip(*(multiprocessing.Pipe() for _ in range(streams)), strict=True)
        for seed, link in enumerate(theirs):
            threading.Thread(
                None, decode, args=[link, prepared.stream(), seed], daemon=True
            ).start()
        rows.append({"path": "in process"} | measure(links, warm_seconds))
    show(rows)


if __name__ == "__main__":
    typer.run(main)
