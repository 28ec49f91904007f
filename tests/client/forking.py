"""Forks after using a model, and has every child and the parent check their own answers.

A program of its own, since a fork would copy the threads and sockets of a test run.
"""

import os
import signal
import sys
import threading
import traceback

import numpy as np
import pytest

import nndriver
from tests.support.models import negation
from tests.support.replica import ONE, counter

CHILDREN, RUNS, SIZE = 3, 30, 20_000


def check(run, seed):
    for step in range(RUNS):
        x = np.full(SIZE, 1000 * seed + step, np.float32)
        np.testing.assert_array_equal(run([x])[0], -x)


def count(stream):
    return int(stream.execute([ONE])[0][0])


def main(where):
    is_local = where == "in process"
    if is_local:
        device = nndriver.open("reference")
    else:
        device = nndriver.connect(sys.argv[2], 60, shared_memory=where == "near", reconnect=0)
    prepared, counting = device.prepare(negation([SIZE])), device.prepare(counter())
    burst, used, unused = prepared.burst(), counting.stream(), counting.stream()
    ways = [prepared.execute, burst.execute, lambda x: prepared.execute_async(x).result()]
    for way in ways:
        check(way, 0)
    assert count(used) == 0

    def child(seed):
        for way in ways:
            check(way, seed)
        assert [count(unused), count(unused)] == [0, 1]
        if is_local:
            assert count(used) == 1
        else:
            with pytest.raises(nndriver.DriverError, match="forked from; reset"):
                count(used)
            used.reset()
            assert count(used) == 0
        check(device.prepare(negation([0])).execute, seed)
        prepared.release()
        device.close()

    # gRPC itself is safe to fork only while no other thread is inside it.
    stop = threading.Event()
    busy = threading.Thread(target=lambda: [check(ways[0], 9) for _ in iter(stop.is_set, True)])
    if where != "far":
        busy.start()
    children = []
    for seed in range(1, CHILDREN + 1):
        if pid := os.fork():
            children.append(pid)
            continue
        signal.alarm(50)
        try:
            child(seed)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    for way in ways:
        check(way, 0)
    statuses = [os.waitpid(pid, 0)[1] for pid in children]
    stop.set()
    assert statuses == [0] * CHILDREN, statuses
    for way in ways:
        check(way, 0)
    assert [count(used), count(unused)] == [1, 0]


if __name__ == "__main__":
    main(sys.argv[1])
