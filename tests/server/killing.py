"""Forks clients, and kills each while the service runs its requests: killing.py ADDRESS COUNT.

gRPC does not survive a fork, so this process imports it and never uses it.
"""

import os
import random
import signal
import sys
import time
import traceback
from concurrent.futures import Future

import numpy as np

import nndriver
from nndriver.client.device import Role
from nndriver.client.hal_requests import Argument, Request
from nndriver.transport.memory import SharedMemory
from tests.support.models import Builder

SIZE = 2**16
X = np.ones(SIZE, np.float32)


def model():
    b = Builder()
    output = b.op("ADD", b.input([SIZE]), b.constant(X), 0)
    b.operands[output]["dimensions"] = [SIZE]
    return b.model(output)


def client(address, model, number, ready):
    """It owns one of everything, and then runs until it is killed."""
    device = nndriver.connect(address, timeout=60, shared_memory=number % 4 != 3)
    prepared = device.prepare(model)
    buffer = device.allocate([], [], [Role(prepared, 0)])
    request = Request(
        [Argument(0, 0, X.nbytes)], [Argument(1)], [SharedMemory(X.nbytes), buffer.token]
    )
    execution, burst, stream = prepared.reusable(request), prepared.burst(), prepared.stream()
    execution.execute_fenced([Future()])
    run = (
        lambda: burst.execute([X]),
        lambda: stream.execute([X]),
        lambda: [each.result() for each in [prepared.execute_async([X]) for _ in range(6)]],
        execution.execute,
        lambda: burst.execute_request(request),
    )[number % 5]
    run()
    os.write(ready, b".")
    while True:
        run()


def main(address, count):
    shared_model, pauses = model(), random.Random(0)
    for number in range(count):
        waiting, ready = os.pipe()
        if not (child := os.fork()):
            try:
                client(address, shared_model, number, ready)
            finally:
                traceback.print_exc()
                os._exit(1)
        os.close(ready)
        os.read(waiting, 1)
        os.close(waiting)
        time.sleep(pauses.uniform(0, 0.002))
        os.kill(child, signal.SIGKILL)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            sys.exit(f"client {number} failed by itself")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
