"""Runs numbered cases in child processes, and notices those that crash or hang one."""

import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

CASE_SECONDS = 60
WHERE_SIGNAL = signal.SIGRTMIN  # An OpenCL compiler takes over the usual ones.
ROOT = Path(__file__).parents[2]
CHILD = (sys.executable, "-m", "tests.fuzz.child")


class Result(NamedTuple):
    number: int
    kind: str
    outcome: str
    fault: str
    """Empty where there is none."""
    seconds: float


def results(first, end, seed=0, only="", child=CHILD, seconds=CASE_SECONDS):
    while first < end:
        for result in _in_one_child(first, end, (seed, only), child, seconds):
            first = result.number + 1
            yield result


def _stop(process):
    """It first prints where it is."""
    process.send_signal(WHERE_SIGNAL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    process.kill()


def _in_one_child(first, end, choices, child, seconds):
    ours, theirs = socket.socketpair()
    ours.settimeout(seconds)
    with tempfile.TemporaryDirectory() as folder, ours, ours.makefile() as lines:
        log = Path(folder, "log")
        with theirs, log.open("w") as output:
            command = [*child, *map(str, (theirs.fileno(), folder, first, end, *choices))]
            process = subprocess.Popen(
                command, cwd=ROOT, pass_fds=[theirs.fileno()], stdout=output, stderr=output
            )
        try:
            for number in range(first, end):
                kind, start = "start", time.monotonic()
                try:
                    (kind,) = json.loads(lines.readline())
                    start = time.monotonic()
                    outcome, fault = json.loads(lines.readline())
                except (TimeoutError, ValueError) as error:
                    outcome = "FAULT: hang" if isinstance(error, TimeoutError) else "FAULT: crash"
                    if isinstance(error, TimeoutError):
                        _stop(process)
                    fault = f"exit {process.wait()}\n{log.read_text(errors='replace')[-4000:]}"
                    assert kind != "start", fault
                    yield Result(number, kind, outcome, fault, time.monotonic() - start)
                    return
                yield Result(number, kind, outcome, fault, time.monotonic() - start)
        finally:
            process.kill()
            process.wait()
