"""What a call to a real service costs over a run in process, beside an empty gRPC call.

python benchmarks/call_overhead.py [MODEL.tflite...] --compute opencl --output results.json
"""

import base64
import ctypes
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import grpc
import numpy as np
import psutil
import typer
from measuring import median_milliseconds, show

import nndriver
from nndriver.cli.files import random_inputs

_IDLE_SECONDS = 1.0
_BURST_CALLS, _EXECUTE_CALLS, _MODEL_RATIO = 1 / 3, 1.5, 1.3


def operation_list(kind, source, constants, result):
    operands = [
        {"lifetime": "SUBGRAPH_INPUT"} | source,
        *({"type": "TENSOR_INT32", "lifetime": "CONSTANT_COPY"} | each for each in constants),
        {"lifetime": "SUBGRAPH_OUTPUT"} | source | result,
    ]
    last = len(operands) - 1
    operations = [{"type": kind, "inputs": [*range(last)], "outputs": [last]}]
    graph = {"operands": operands, "operations": operations, "inputs": [0], "outputs": [last]}
    return nndriver.Model.from_dict({"main": graph})


def tiny_model():
    return operation_list("NEG", {"type": "TENSOR_FLOAT32", "dimensions": [16]}, [], {})


def image_sized_model():
    """A classifier's traffic with next to none of its work: 150 kB in, and 1 kB out."""
    image = {"type": "TENSOR_QUANT8_ASYMM", "scale": 1, "dimensions": [224 * 224 * 3]}
    constants = [
        {"dimensions": [1], "data": base64.b64encode(np.int32(each).tobytes()).decode()}
        for each in (0, 1001)
    ]
    return operation_list("SLICE", image, constants, {"dimensions": [1001]})


def serve_empty_calls(address):
    server = grpc.server(ThreadPoolExecutor(4))
    method = {"Call": grpc.unary_unary_rpc_method_handler(lambda request, context: b"")}
    server.add_registered_method_handlers("Empty", method)
    server.add_insecure_port(address)
    server.start()
    multiprocessing.parent_process().join()


def start_empty_server(address, cleanup):
    process = multiprocessing.get_context("spawn").Process(target=serve_empty_calls, args=[address])
    process.start()
    cleanup.callback(process.kill)


def start_service(address, compute, cleanup):
    options = ["--compute", compute] if compute else []
    command = [sys.executable, "-m", "nndriver", "serve", "--listen", address, *options]
    process = cleanup.enter_context(subprocess.Popen(command))
    cleanup.callback(process.terminate)
    return process


def compare(name, model, local, remote, far, empty_call):
    here, there = local.prepare(model), remote.prepare(model)
    if here.placement != there.placement:
        raise SystemExit(f"{name}: the two processes placed it differently; pass --compute")
    inputs = random_inputs(here.inputs)
    with here, there, there.burst() as burst:
        runs = {"in_process": here.execute, "burst": burst.execute, "execute": there.execute}
        runs["by_grpc"] = far.prepare(model).execute
        for way, run in [*runs.items()] * 2:
            if not all(map(np.array_equal, run(inputs), here.execute(inputs))):
                raise SystemExit(f"{name}: the output of {way} is wrong")
        runs["empty_call"] = lambda _: empty_call(bytes(64))
        us = {way: 1e3 * ms for way, ms in median_milliseconds(runs, inputs).items()}
    return {
        "model": name,
        "backends": ",".join(dict.fromkeys(here.placement)),
        "burst": type(burst).__name__,
        **{f"{way}_us": each for way, each in us.items()},
        "burst_adds_calls": (us["burst"] - us["in_process"]) / us["empty_call"],
        "grpc_adds_calls": (us["by_grpc"] - us["in_process"]) / us["empty_call"],
        "burst_ratio": us["burst"] / us["in_process"],
    }


def cpu_seconds(pid):
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        return math.nan
    return time.clock_gettime(clock.value)


def idle_share(service):
    """Of one core, in client and service together. gRPC's own polling is part of it."""
    time.sleep(0.1)
    pids = [os.getpid(), service.pid, *(x.pid for x in psutil.Process(service.pid).children())]
    before = sum(map(cpu_seconds, pids))
    time.sleep(_IDLE_SECONDS)
    return (sum(map(cpu_seconds, pids)) - before) / _IDLE_SECONDS


def idle_shares(remote, service):
    prepared = remote.prepare(tiny_model())
    inputs, without = random_inputs(prepared.inputs), idle_share(service)
    with prepared.burst() as burst:
        for _ in range(1000):
            burst.execute(inputs)
        return {"without_a_burst": without, "with_a_burst": idle_share(service)}


def main(
    models: Annotated[list[Path] | None, typer.Argument()] = None,
    compute: str | None = None,
    output: Path | None = None,
):
    cases = {"tiny": tiny_model(), "150 kB, no work": image_sized_model()}
    cases |= {path.stem: nndriver.Model.load(path) for path in models or ()}
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        address, empty_address = f"unix:{folder}/nn.sock", f"unix:{folder}/empty.sock"
        service = start_service(address, compute, cleanup)
        start_empty_server(empty_address, cleanup)
        local = cleanup.enter_context(nndriver.open(compute))
        remote = cleanup.enter_context(nndriver.connect(address, timeout=60))
        far = cleanup.enter_context(nndriver.connect(address, shared_memory=False))
        backoff = [("grpc.initial_reconnect_backoff_ms", 100)]
        channel = cleanup.enter_context(grpc.insecure_channel(empty_address, backoff))
        empty_call = channel.unary_unary("/Empty/Call", _registered_method=True)
        empty_call(b"", timeout=60, wait_for_ready=True)
        idle = idle_shares(remote, service)
        rows = [compare(*case, local, remote, far, empty_call) for case in cases.items()]
    goals = {
        "a burst adds at most a third of a call": rows[0]["burst_adds_calls"] <= _BURST_CALLS,
        "execute by gRPC adds at most 1.5 calls": rows[0]["grpc_adds_calls"] <= _EXECUTE_CALLS,
        # Some kernels count a process's time in hundredths of a second.
        "an idle burst uses no CPU": idle["with_a_burst"] - idle["without_a_burst"] < 0.015,
    }
    for row in rows[2:]:
        goals[f"{row['model']}: a burst takes at most 1.3x"] = row["burst_ratio"] <= _MODEL_RATIO
    show(rows)
    show([{"idle": key, "share of a core": value} for key, value in idle.items()])
    show([{"goal": goal, "met": is_met} for goal, is_met in goals.items()])
    if output:
        results = {"cores": len(os.sched_getaffinity(0)), "runs": rows, "idle": idle, "met": goals}
        output.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
