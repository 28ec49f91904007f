"""Three real services behind haproxy, of which one is killed and one restarted under load."""

import itertools
import re
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

import nndriver
from tests.support.balancer import SHIPPED, balancing, plain
from tests.support.models import NONE, Builder, noise
from tests.support.service import NNDRIVER, eventually

X = noise((8192,))
WAYS = ("execute", "burst", "async", "prepare")
RUNS_OF_A_PHASE = 20


class Service:
    def __init__(self, log):
        self._log, self.address = log, "127.0.0.1:0"
        self.start()

    def start(self):
        command = [*NNDRIVER, "serve", "--listen", self.address, "--compute", "reference"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log)

    def wait_until_ready(self):
        assert eventually(lambda: "listens on" in self._log.read_text()), self._log.read_text()
        self.address = re.search(r"listens on (\S+)", self._log.read_text())[1]

    def kill(self):
        if self.process.poll() is None:
            supervisor = psutil.Process(self.process.pid)
            for each in (supervisor, *supervisor.children()):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        self.process.wait()


def adder(amount):
    b = Builder()
    return b.model(b.op("ADD", b.input(X.shape), b.constant(np.full_like(X, amount)), NONE))


def load(device, way, number, done, stop, hurry):
    """Each client has its own model and each run its own input, so a stray answer would show."""
    prepared = device.prepare(adder(number))
    burst = prepared.burst()
    for step in itertools.count():
        if stop.is_set():
            return
        x, amount = X + step, number
        if way == "async":
            outputs = [each.result() for each in [prepared.execute_async([x]) for _ in range(3)]]
        elif way == "prepare":
            with device.prepare(adder(amount := 100 * number + step % 5)) as fresh:
                outputs = [fresh.execute([x])]
        else:
            outputs = [(burst if way == "burst" else prepared).execute([x])]
        for (output,) in outputs:
            np.testing.assert_array_equal(output, x + np.float32(amount))
        done[number] += 1
        hurry.wait(0.05)


@pytest.mark.parametrize("config", [plain("roundrobin"), SHIPPED], ids=["round robin", "shipped"])
def test_no_stateless_request_is_lost_or_wrong(tmp_path, config):
    done, stop, hurry = Counter(), threading.Event(), threading.Event()
    hurry.set()

    def go_on():
        goal = {number: done[number] + RUNS_OF_A_PHASE for number in range(len(clients))}

        def has_gone_on():
            for client in clients:
                assert not client.done(), client.result()
            return all(done[number] >= runs for number, runs in goal.items())

        assert eventually(has_gone_on), done

    with ExitStack() as stack:
        services = [Service(tmp_path / f"{number}.log") for number in range(3)]
        for service in services:
            stack.callback(service.kill)
        for service in services:
            service.wait_until_ready()
        killed, restarted, survivor = services
        balancer = stack.enter_context(balancing(config, [each.address for each in services]))
        threads = stack.enter_context(ThreadPoolExecutor(64))
        clients = []
        for number, (way, is_shared) in enumerate(itertools.product(WAYS, (True, False))):
            device = stack.enter_context(
                nndriver.connect(balancer.address, 60, shared_memory=is_shared)
            )
            clients.append(threads.submit(load, device, way, number, done, stop, hurry))
        stack.callback(stop.set)
        go_on()
        killed.kill()
        go_on()
        restarted.process.send_signal(signal.SIGTERM)
        assert restarted.process.wait(60) == 0
        hurry.clear()  # The load is lighter while it starts, so that it gets a core.
        restarted.start()
        restarted.wait_until_ready()
        hurry.set()
        go_on()
        # The last goes too, so that every client has moved, and to a replica that is new.
        survivor.kill()
        go_on()
        stop.set()
        for client in clients:
            client.result(60)
        print(f"{done.total()} rounds by {len(clients)} clients")
