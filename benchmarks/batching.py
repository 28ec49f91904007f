"""The throughput of many client processes, with batching and without it.

python benchmarks/batching.py MODEL.tflite resnet50 --path execute --path triton --output out.json

Every client has inputs of its own, and holds each result against the one that it got alone from the
service without batching. The paths are our client as it comes, the same without shared memory,
tritonclient, and tritonclient's calls that do nothing.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from measuring import error_of, show
from prometheus_client.parser import text_string_to_metric_families
from sources import load_source

import nndriver
from nndriver.transport.uploads import Upload
from nndriver.v1 import driver_pb2 as pb

_INPUTS_EACH, _ROUNDS, _ROUND_SECONDS = 3, 3, 1.0


class Service:
    def __init__(self, cleanup, compute, models, workers, *options):
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        address = f"unix:{folder}/nn.sock" if workers == 1 else "127.0.0.1:0"
        command = [
            *(sys.executable, "-m", "nndriver", "serve", "-c", compute, "--store", ""),
            *("--listen", address, "--workers", str(workers), "--metrics", "127.0.0.1:0"),
            *("--log-format", "json", *(f"--model={name}={path}" for name, path in models)),
        ]
        self._process = cleanup.enter_context(
            subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True)
        )
        cleanup.callback(self._process.terminate)

    def wait_until_ready(self):
        records = map(json.loads, self._process.stderr)
        self.address = next(records)["address"]
        self._port = next(each["port"] for each in records if "port" in each)

    def batched(self):
        """How many requests, in how many runs."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self._port}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        values = Counter()
        for sample in (each for family in families for each in family.samples):
            values[sample.name] += sample.value
        return np.array([values[f"nndriver_batch_size_{each}"] for each in ("sum", "count")])


def way_to_run(cleanup, address, path, name, message, half):
    device = cleanup.enter_context(nndriver.connect(address, 60, shared_memory=path != "grpc"))
    prepared = device.prepare(Upload.from_message(pb.Model.FromString(message)).load(), half=half)
    if path in ("execute", "grpc"):
        return prepared.inputs, prepared.execute
    import tritonclient.grpc as triton  # Here, so that only this path needs it.

    client = cleanup.enter_context(triton.InferenceServerClient(address))
    described = client.get_model_metadata(name)

    def infer(arrays):
        inputs = [
            triton.InferInput(each.name, array.shape, each.datatype).set_data_from_numpy(array)
            for each, array in zip(described.inputs, arrays, strict=True)
        ]
        result = client.infer(name, inputs)
        return [result.as_numpy(each.name) for each in described.outputs]

    def ask_only(arrays):
        return [np.array(client.is_server_live())]

    return prepared.inputs, infer if path == "triton" else ask_only


def noise(random, info):
    shape = [abs(extent) for extent in info.shape]
    if info.dtype.kind == "f":
        return random.uniform(-1, 1, shape).astype(info.dtype)
    return random.integers(0, 256, shape).astype(info.dtype)


def client(link, seed):
    random = np.random.default_rng(seed)
    while case := link.recv():
        with ExitStack() as cleanup:
            addresses, *model = case
            infos, runs = zip(*(way_to_run(cleanup, x, *model) for x in addresses), strict=True)
            inputs = [[noise(random, each) for each in infos[0]] for _ in range(_INPUTS_EACH)]
            expected = [*map(runs[0], inputs)]
            link.send(None)
            while order := link.recv():
                side, start, end = order
                time.sleep(max(start - time.monotonic(), 0))
                results = []
                while time.monotonic() < end:
                    results.append(runs[side](inputs[len(results) % _INPUTS_EACH]))
                errors = (error_of(x, expected[i % _INPUTS_EACH]) for i, x in enumerate(results))
                link.send((len(results), max(errors, default=0)))


def ask_all(links, message):
    for link in links:
        link.send(message)
    return [link.recv() for link in links]


def load(links, side, seconds):
    start = time.monotonic() + 0.05
    counts, errors = zip(*ask_all(links, (side, start, start + seconds)), strict=True)
    return sum(counts) / seconds, max(errors)


def compare(links, services, case, warm_seconds):
    ask_all(links, ([each.address for each in services], *case))
    warming = [load(links, 1, _ROUND_SECONDS) for _ in range(warm_seconds)]
    print("warming:", *(f"{rate:.0f}" for rate, _ in warming), file=sys.stderr)
    before = services[1].batched()
    rounds = np.array([[load(links, x, _ROUND_SECONDS) for x in (0, 1)] for _ in range(_ROUNDS)])
    requests, runs = services[1].batched() - before
    alone, _ = load(links[:1], 1, _ROUND_SECONDS)
    for link in links:
        link.send(None)
    plain, batched = np.median(rounds[..., 0], axis=0)
    return {
        "one_client": round(alone),
        "unbatched": round(plain),
        "batched": round(batched),
        "times": batched / plain,
        "mean_batch": requests / max(runs, 1),
        "error": max([rounds[..., 1].max(), *(error for _, error in warming)]),
    }


def main(
    sources: list[str],
    paths: Annotated[list[str], typer.Option("--path", help="execute, grpc, triton or empty")] = [  # noqa: B006
        "execute"
    ],
    clients: int = 32,
    workers: Annotated[int, typer.Option(help="More than one listen on a port.")] = 1,
    compute: str = "opencl",
    warm_seconds: Annotated[int, typer.Option(help="Under load, while batches compile.")] = 12,
    output: Path | None = None,
):
    with ExitStack() as cleanup:
        links = []
        for seed in range(clients):  # Forked now, while this process has not used gRPC or torch.
            link, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(None, client, args=[theirs, seed])
            process.start()
            theirs.close()
            cleanup.callback(process.kill)
            links.append(link)
        files = [(Path(each).stem, each) for each in sources if each.endswith(".tflite")]
        named = files if {"triton", "empty"} & {*paths} else []
        services = [
            Service(cleanup, compute, named, workers, "--max-batch", size) for size in ("1", "32")
        ]
        for each in services:
            each.wait_until_ready()
        rows = []
        for source in sources:
            (model, half), name, warm = load_source(source), Path(source).stem, warm_seconds
            message = Upload.of(model).message(inline=True)[0].SerializeToString()
            keeper = cleanup.enter_context(nndriver.connect(services[1].address))
            cleanup.enter_context(keeper.prepare(model, half=half))  # With it, its batches stay.
            for path in paths:
                if path in ("execute", "grpc") or source.endswith(".tflite"):
                    measured = compare(links, services, (path, name, message, half), warm)
                    rows.append({"model": name, "path": path} | measured)
                    print(rows[-1], file=sys.stderr)
                    warm = 1
    show(rows)
    if output:
        output.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    typer.run(main)
