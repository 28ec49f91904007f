"""A real service in a process of its own, and a backend that shows what a service does."""

import subprocess
import sys
import tempfile
import threading
import time
import weakref
from contextlib import contextmanager

import psutil

from nndriver.client.transports.rpc import GrpcTransport
from nndriver_reference.backend import ReferenceWorkload
from tests.support.backends import Picky

NNDRIVER = [sys.executable, "-m", "nndriver"]


@contextmanager
def running_service(*options):
    """Gives (address, process)."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/nn.sock"
        process = subprocess.Popen([*NNDRIVER, "serve", "--listen", address, *options])
        try:
            yield address, process
        finally:
            process.kill()
            process.wait()


def worker_of(service):
    """The one worker of a service that is ready."""
    (worker,) = psutil.Process(service.pid).children()
    return worker


class Watched(Picky):
    """Knows which of its workloads are alive, and can hold a run in flight."""

    def __init__(self):
        super().__init__(refuses={"RSQRT"})
        self.alive = weakref.WeakSet()
        self.running, self.may_finish = threading.Event(), threading.Event()
        self.may_finish.set()
        self.seen = []
        """The inputs of each run, in the order that they began."""

    def compile(self, graph):
        backend = self

        class Held(ReferenceWorkload):
            def run(self, inputs):
                backend.seen.append([each.copy() for each in inputs])
                backend.running.set()
                assert backend.may_finish.wait(60)
                return super().run(inputs)

        held = Held(graph)
        self.alive.add(held)
        return held


def eventually(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.05)
    return False


def record_grpc_calls(monkeypatch, method):
    """Gives a list of the requests for the method that clients send over gRPC."""
    sent, find = [], GrpcTransport._method

    def finding(self, name):
        real = find(self, name)

        def call(request, *arguments):
            sent.append(request)
            return real(request, *arguments)

        def future(request, *arguments):
            sent.append(request)
            return real.future(request, *arguments)

        call.future = future
        return call if name == method else real

    monkeypatch.setattr(GrpcTransport, "_method", finding)
    return sent
