"""Requests a second over the network, beside a release and beside servers that do nothing.

python benchmarks/serving.py RELEASE_TREE MODEL.tflite
python benchmarks/serving.py RELEASE_TREE MODEL.tflite --row kills --row memory

Servers that do nothing have a port for each process, so their connections are spread evenly.
"""

import json
import math
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import grpc
import numpy as np
import psutil
import typer
from measuring import cell, median_milliseconds
from serving_load import Call

import nndriver
from nndriver.cli.files import random_inputs
from nndriver.transport import wire
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import inference_pb2 as oip
from nndriver.v1.driver_pb2_grpc import DriverStub

ROWS = ("ours", "latency", "idle", "release")
_INFERENCE = "/inference.GRPCInferenceService/"
_WARM_SECONDS, _FIRST_SECONDS = 1, 2
_RELEASE_WARM_SECONDS = 10  # It compiles its batch sizes under load.
_OUR_CLIENTS = 8
_MEMORY_REQUESTS = 1_000_000


def report(name, **values):
    print(f"{name:34}", *(f"{key}={cell(x)}" for key, x in values.items()), flush=True)


class Helper:
    """A process of serving_load.py."""

    def __init__(self, cleanup):
        command = [sys.executable, str(Path(__file__).with_name("serving_load.py"))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cleanup.callback(self.process.wait)
        cleanup.callback(self.process.kill)

    def order(self, *order):
        pickle.dump(order, self.process.stdin)
        self.process.stdin.flush()

    def result(self):
        return pickle.load(self.process.stdout)


def helpers(cleanup, count):
    started = [Helper(cleanup) for _ in range(count)]
    for each in started:
        each.result()
    return started


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Service:
    """`nndriver serve` with one named model, and the calls that run it."""

    def __init__(self, cleanup, model, options, tree=None):
        self.model, self.address = model, f"127.0.0.1:{free_port()}"
        self.http = f"127.0.0.1:{free_port()}"
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        options = [*options, "--listen", self.address, "--store", folder, f"--model=m={model}"]
        inherited = os.environ.get("PYTHONPATH", "")
        paths = {"PYTHONPATH": f"{tree}/driver:{tree}/backends:{inherited}"} if tree else {}
        command = [sys.executable, "-P", "-m", "nndriver", "serve", *options]
        command += [] if tree else ["--http", self.http]
        process = subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | paths
        )
        cleanup.callback(process.wait)
        cleanup.callback(process.terminate)
        for line in process.stderr:
            print(line, end="", flush=True)
            if line.startswith("nndriver listens"):
                break
        threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
        self._supervisor = psutil.Process(process.pid)
        self._channel = cleanup.enter_context(grpc.insecure_channel(self.address))

    def children(self, role=""):
        found = self._supervisor.children()
        return [each for each in found if any(x.endswith(role) for x in each.cmdline())]

    def processes(self):
        return [self._supervisor, *self.children()]

    def inference_calls(self, inputs, expected):
        """Over gRPC and over HTTP."""
        asked = oip.ModelMetadataRequest(name="m").SerializeToString()
        answer = self._channel.unary_unary(_INFERENCE + "ModelMetadata")(asked)
        raw, described = [each.tobytes() for each in inputs], []
        request = oip.ModelInferRequest(model_name="m", raw_input_contents=raw)
        for port, x in zip(
            oip.ModelMetadataResponse.FromString(answer).inputs, inputs, strict=True
        ):
            tensor = {"name": port.name, "datatype": port.datatype, "shape": x.shape}
            request.inputs.add(**tensor)
            described.append(tensor | {"parameters": {"binary_data_size": x.nbytes}})
        document = {"inputs": described, "parameters": {"binary_data_output": True}}
        header = json.dumps(document).encode()
        headers = {"Inference-Header-Content-Length": str(len(header))}
        return (
            Call(self.address, _INFERENCE + "ModelInfer", request.SerializeToString(), expected),
            Call(self.http, "/v2/models/m/infer", b"".join([header, *raw]), expected, headers),
        )

    def execute_call(self, inputs, expected):
        stub = DriverStub(self._channel)
        self._session = stub.OpenSession(pb.OpenSessionRequest())
        model = pb.Model(tflite=self.model.read_bytes())
        prepared = stub.Prepare(pb.PrepareRequest(session=next(self._session).session, model=model))
        request = pb.ExecuteRequest(handle=prepared.handle)
        for each in inputs:
            wire.fill_tensor(request.inputs.add(), each)
        path = "/nndriver.v1.Driver/Execute"
        return Call(self.address, path, request.SerializeToString(), expected)


class Load:
    def __init__(self, clients, in_flight, seconds, shows_cpu):
        self._clients, self._in_flight = clients, in_flight
        self.seconds, self._shows_cpu = seconds, shows_cpu

    def start(self, calls, warm, seconds, most=math.inf):
        for number, client in enumerate(self._clients):
            call, share = calls[number % len(calls)], most / len(self._clients)
            client.order("send", call, self._in_flight, warm, seconds, share)

    def finish(self):
        results = [each.result() for each in self._clients]
        total = {key: sum(x[key] for x in results) for key in ("rate", "answered", "wrong")}
        return total, [seconds for each in results for seconds in each["errors"]]

    def rate(self, name, calls, servers, warm=_WARM_SECONDS, seconds=None):
        watched = [*servers, *(psutil.Process(each.process.pid) for each in self._clients)]
        for each in watched:
            each.cpu_percent()
        self.start(calls, warm, seconds or self.seconds)
        total, errors = self.finish()
        report(name, per_second=round(total["rate"]), wrong=total["wrong"], failed=len(errors))
        if self._shows_cpu:
            shares = [round(each.cpu_percent()) for each in watched]
            report("  CPU, %", servers=shares[: len(servers)], clients=shares[len(servers) :])
        return total["rate"]

    def median_us(self, name, call):
        self._clients[0].order("send", call, 1, _WARM_SECONDS / 2, self.seconds / 2, math.inf)
        result = self._clients[0].result()
        report(name, median_us=round(result["median"] * 1e6), wrong=result["wrong"])
        return result["median"] * 1e6


@contextmanager
def idle_servers(call, count):
    """Gives a call for each, and the processes."""
    with ExitStack() as cleanup:
        calls, servers = [], helpers(cleanup, count)
        for server in servers:
            port, protocol = free_port(), "grpc" if call.headers is None else "http"
            server.order("serve", protocol, port, b"".join(call.expected))
            server.result()
            calls.append(replace(call, address=f"127.0.0.1:{port}", path="/Idle/Call"))
        yield calls, [psutil.Process(each.process.pid) for each in servers]


def survive_kills(service, load, calls, inputs, expected):
    """Stock clients make the load, and our own client runs beside them."""
    stop, prepared_all = threading.Event(), threading.Barrier(_OUR_CLIENTS + 1, timeout=120)

    def our_client():
        outcomes = []
        with nndriver.connect(service.address, 60, shared_memory=False) as device:
            prepared = device.prepare(nndriver.Model.load(service.model))
            prepared_all.wait()
            while not stop.is_set():
                try:
                    outcomes.append([x.tobytes() for x in prepared.execute(inputs)] == expected)
                except nndriver.DriverError:
                    outcomes.append(False)
        return outcomes

    for role in ("front", "worker"):
        stop.clear()
        with ThreadPoolExecutor(_OUR_CLIENTS) as threads:
            ours = [threads.submit(our_client) for _ in range(_OUR_CLIENTS)]
            prepared_all.wait()
            load.start(calls, 0, 3 * load.seconds)
            time.sleep(load.seconds)
            for victim in service.children(role)[:1]:
                victim.kill()
            total, errors = load.finish()
            stop.set()
            outcomes = [outcome for each in ours for outcome in each.result()]
        report(f"a {role} killed: our client", runs=len(outcomes), lost=outcomes.count(False))
        slowest = max(errors, default=0.0)
        report("  stock clients", **total, retryable_errors=len(errors), slowest_error_s=slowest)


def watch_memory(service, load, calls, requests):
    for name, count in (("after warming up", requests // 20), ("afterwards", requests)):
        load.start(calls, 0, math.inf, count)
        total, errors = load.finish()
        sizes = [round(each.memory_info().rss / 2**20) for each in service.processes()]
        report(f"memory {name}", **total, failed=len(errors), resident_mib=sizes)


def main(
    release: Path,
    model: Path,
    row: Annotated[list[str] | None, typer.Option(help=f"Of {ROWS}, kills and memory.")] = None,
    fronts: int | None = None,
    compute: str | None = None,
    processes: int = 8,
    in_flight: Annotated[int, typer.Option(help="For each process.")] = 8,
    seconds: float = 4,
    cpu: Annotated[bool, typer.Option(help="Show each process's share of a core.")] = False,
    requests: Annotated[int, typer.Option(help="For the row memory.")] = _MEMORY_REQUESTS,
):
    rows, common = row or ROWS, ["--compute", compute] * bool(compute)
    with nndriver.open(compute=compute and compute.split(",")) as device:
        prepared = device.prepare(nndriver.Model.load(model))
        inputs = random_inputs(prepared.inputs)
        expected = [np.asarray(each).tobytes() for each in prepared.execute(inputs)]
        run_us = median_milliseconds({"run": prepared.execute}, inputs)["run"] * 1e3
    report("one run in process", median_us=round(run_us))
    rates, medians = {}, {}
    with ExitStack() as cleanup:
        load = Load(helpers(cleanup, processes), in_flight, seconds, cpu)
        with ExitStack() as running:
            options = common + ["--fronts", str(fronts)] * (fronts is not None)
            service = Service(running, model, options)
            infer, http = service.inference_calls(inputs, expected)
            everyone, count = service.processes(), len(service.children("front")) or 1
            if "ours" in rows:
                rates["first"] = load.rate("first 2 s", [infer], everyone, 0, _FIRST_SECONDS)
            calls = {"ModelInfer": infer, "Execute": service.execute_call(inputs, expected)}
            for name, call in (calls | {"HTTP": http}).items():
                if "ours" in rows:
                    rates[name] = load.rate(name, [call], everyone)
                if "latency" in rows:
                    medians[name] = load.median_us(f"{name}, one at a time", call)
            if "memory" in rows:
                watch_memory(service, load, [*calls.values(), http], requests)
            if "kills" in rows:
                survive_kills(service, load, [infer, http], inputs, expected)
        for name, call in (("grpcio", infer), ("aiohttp", http)) * ("idle" in rows):
            with idle_servers(call, count) as (idle, servers):
                rates[name] = load.rate(f"{count} x {name}, doing nothing", idle, servers)
                medians[name] = load.median_us(f"{name}, one at a time", idle[0]) + run_us
        if "release" in rows:
            old = Service(cleanup, model, common, release.resolve())
            call, everyone = old.inference_calls(inputs, expected)[0], old.processes()
            rates["old ModelInfer"] = load.rate(
                "release, ModelInfer", [call], everyone, _RELEASE_WARM_SECONDS
            )
            call = old.execute_call(inputs, expected)
            rates["old Execute"] = load.rate("release, Execute", [call], everyone)
    pairs = [("Execute", "grpcio"), ("ModelInfer", "grpcio"), ("HTTP", "aiohttp")]
    others = [("Execute", "old Execute"), ("ModelInfer", "old ModelInfer"), ("first", "ModelInfer")]
    for kind, figures, compared in (("rate", rates, pairs + others), ("time", medians, pairs)):
        for ours, peer in compared:
            if figures.get(ours) and figures.get(peer):
                report(f"{kind}: {ours} / {peer}", times=figures[ours] / figures[peer])


if __name__ == "__main__":
    typer.run(main)
