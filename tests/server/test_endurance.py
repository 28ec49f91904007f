"""Many threads on one model, and many clients that die."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nndriver
from nndriver.engine.scheduler import IDLE_SECONDS
from nndriver.server.models import cache
from nndriver.server.server import Server
from nndriver.transport.address import Address
from tests.server import killing
from tests.support.models import RELU, SAME, Builder, noise
from tests.support.service import eventually, running_service, worker_of

KILLED_CLIENTS = int(os.environ.get("NNDRIVER_KILLED_CLIENTS", "150"))
THREADS, RUNS = 16, 12


@pytest.fixture(scope="module")
def network():
    b = Builder()
    x = b.input([1, 32, 32, 8])
    weights, bias = b.constant(noise((8, 3, 3, 8))), b.constant(noise((8,)))
    hidden = b.op("CONV_2D", x, weights, bias, SAME, 1, 1, RELU)
    return b.model(b.op("SOFTMAX", b.op("ADD", hidden, x, 0), 0.1))


@pytest.mark.parametrize("where", ["in process", "shared memory", "gRPC alone"])
def test_sixteen_threads_get_the_results_of_lone_runs(opencl, network, where):
    with Server(opencl, Address.parse("127.0.0.1:0")) as server:
        remote = nndriver.connect(str(server.address), shared_memory=where == "shared memory")
        prepared = (opencl if where == "in process" else remote).prepare(network)
        assert set(prepared.placement) == {"opencl"}
        inputs = [[noise((1, 32, 32, 8), seed=seed)] for seed in range(THREADS * RUNS)]
        lone, together = [prepared.execute(x) for x in inputs], threading.Barrier(THREADS)

        def work(number):
            ways = [prepared.execute, prepared.burst().execute]
            ways.append(lambda x: prepared.execute_async(x).result())
            together.wait(60)
            for run in range(number * RUNS, (number + 1) * RUNS):
                np.testing.assert_array_equal(ways[run % 3](inputs[run]), lone[run])

        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(work, range(THREADS)))


def footprint(pid):
    folder = Path("/proc", str(pid))
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    return {
        "descriptors": len(os.listdir(folder / "fd")),  # noqa: PTH208
        "threads": int(status["Threads"]),
        "pools": (folder / "maps").read_text().count("memfd:nndriver"),
        "kilobytes": int(status["VmRSS"].split()[0]),
    }


def test_killed_clients_leave_nothing_behind():
    def kill(count):
        command = [sys.executable, "-m", killing.__name__, address, str(count)]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[2])

    def is_back():
        after.update(footprint(worker_of(service).pid))
        # The pool that prepares models starts a thread whenever more jobs meet than ever before.
        most = before | {"threads": before["threads"] + cache._JOBS}
        return all(after[key] <= most[key] for key in ("descriptors", "threads", "pools"))

    with running_service("--compute", "reference") as (address, service):
        kill(20)  # So that imports, caches and the allocator's arenas exist.
        time.sleep(IDLE_SECONDS + 1)
        before, after = footprint(worker_of(service).pid), {}
        assert before["pools"] == 0
        kill(KILLED_CLIENTS)
        assert eventually(is_back), (before, after)
        print(before, after)
        # Each client had more than 500 kB there.
        assert after["kilobytes"] - before["kilobytes"] < 16_000, (before, after)
        with nndriver.connect(address) as device:
            assert (device.prepare(killing.model()).execute([killing.X])[0] == 2).all()
