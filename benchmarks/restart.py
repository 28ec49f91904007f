"""How long a client goes without answers when the worker is killed under it.

Meanwhile stock gRPC clients, which do not retry, make new connections. Those that fail are counted.

python benchmarks/restart.py MODEL.tflite --compute opencl
"""

import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil
import typer
from measuring import error_of, show

import nndriver
from nndriver.cli.files import random_inputs
from nndriver.v1.driver_pb2 import GetCapabilitiesRequest
from nndriver.v1.driver_pb2_grpc import DriverStub

_LOAD_SECONDS, _PROBE_SECONDS = 0.3, 0.05


def probe(address, worker):
    """Calls anew from the worker's end until one is answered. Gives whether each call failed."""
    while worker.is_running():
        time.sleep(_PROBE_SECONDS / 10)
    calls = []
    with ExitStack() as channels:
        while not any(call.done() and not call.exception() for call in calls):
            channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
            stub = DriverStub(channels.enter_context(channel))
            calls.append(stub.GetCapabilities.future(GetCapabilitiesRequest(), timeout=60))
            time.sleep(_PROBE_SECONDS)
        return [call.exception() is not None for call in calls]


def survive_a_kill(worker, prepared, inputs, expected):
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
        prober = cleanup.enter_context(ThreadPoolExecutor(1))
        results, refusals = [], []
        for _ in range(kills):
            children = psutil.Process(service.pid).children()
            (worker,) = (x for x in children if "nndriver.server.supervision.worker" in x.cmdline())
            probing = prober.submit(probe, address, worker)
            results.append(survive_a_kill(worker, prepared, inputs, expected))
            refusals += probing.result()
    gaps, failures, errors = zip(*results, strict=True)
    row = {"kills": kills, "median_s": statistics.median(gaps), "longest_s": max(gaps)}
    row |= {"failed_calls": sum(failures), "error": max(errors)}
    show([row | {"new_connections": len(refusals), "refused": sum(refusals)}])


if __name__ == "__main__":
    typer.run(main)
