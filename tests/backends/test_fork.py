"""A model prepared on the CPU works in forked children, and their exit leaves it working."""

import os
import subprocess
import sys

import pytest

# The children exit in the ordinary way, so that destructors and exit handlers run.
PROGRAM = """
import os, signal, sys, threading
import numpy as np
import nndriver
from nndriver_litert import loading
from tests.support.nets import built

compute, form = sys.argv[1:]
if form == "large":
    loading.LARGE_WEIGHTS_BYTES = 0

def build(n):
    x = n.op("FULLY_CONNECTED", n.input((-1, 256)), np.eye(256), None, table="FullyConnected")
    return n.opaque_round(x) if form == "sandboxed" else x

prepared = nndriver.open(compute).prepare(nndriver.Model.from_tflite(built(build)[0]))

def check(value, batch=64):
    x = np.full((batch, 256), value, np.float32)
    assert np.array_equal(prepared.execute([x])[0], x)

def keep_running():
    while not done.is_set():
        check(-1)

def fork(value):
    if not (child := os.fork()):
        signal.alarm(60)
        for batch in (64, 64, 3):
            check(value, batch)
        sys.exit()
    return child

check(1)
children, done = [fork(2)], threading.Event()
threads = [threading.Thread(target=keep_running, daemon=True) for _ in range(3)]
for thread in threads:
    thread.start()
children += [fork(3), fork(4)]
print([os.waitpid(child, 0)[1] for child in children], all(each.is_alive() for each in threads))
done.set()
for thread in threads:
    thread.join()
check(5, 7)
"""


@pytest.mark.parametrize(
    ("compute", "form", "threads"),
    [
        ("reference", "plain", 1),
        ("litert", "plain", 1),
        ("litert", "plain", 2),
        ("litert", "large", 2),
        ("litert", "sandboxed", 2),
    ],
)
def test_children_get_their_own_answers(compute, form, threads):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, compute, form],
        env=os.environ | {"NNDRIVER_CPU_THREADS": str(threads)},
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert (result.returncode, result.stdout) == (0, "[0, 0, 0] True\n"), result.stderr
