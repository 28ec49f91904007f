"""One worker's process, as its supervisor sees it."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from typing import TypeVar

from nndriver.limits import Limits
from nndriver.server.monitoring.ledger import LEDGER_BYTES, Entry, Ledger
from nndriver.server.supervision.blame import Ending
from nndriver.server.supervision.messages import Order, receive, send

DEVICE_LOST = 70
"""A worker's exit status."""
HEARTBEAT_SECONDS = SIGNAL_CHECK_SECONDS = 0.25
_CHECK_SECONDS = 0.25
_GRACE_SECONDS = 1.0  # In which a loop can notice its limit, and end by itself.
_LEAST_SILENCE_SECONDS = 5.0
_SCRAPE_SECONDS = 2.0

_Message = TypeVar("_Message")


class WorkerEnded(Exception):
    pass


class WorkerProcess:
    """It ends with the thread that made it."""

    def __init__(self, order: Order, environment: Mapping[str, str]) -> None:
        self._limits = order.settings.limits
        (self._link, link), (self._scrapes, scrapes) = Pipe(), Pipe()
        descriptor = os.memfd_create("ledger")
        with link, scrapes, os.fdopen(descriptor, "rb"):
            os.ftruncate(descriptor, LEDGER_BYTES)
            self._ledger = Ledger(descriptor)
            inherited = link.fileno(), scrapes.fileno(), descriptor
            self._process = subprocess.Popen(
                # With -P and the path below, it finds the very modules that this process does.
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "nndriver.server.supervision.worker",
                    *map(str, inherited),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=inherited,
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.pid = self._process.pid
        self._born = self._checked = self._awake_since = time.monotonic()
        self._hang: Ending | None = None
        self._scraping = threading.Lock()
        self.tell(order)

    def tell(self, message: object) -> None:
        with suppress(OSError):  # `hear` will notice.
            send(self._link, message)

    def hear(self, kind: type[_Message]) -> _Message:
        """Meanwhile it kills a worker that hangs."""
        while not self._link.poll(_CHECK_SECONDS):
            if self._process.poll() is not None:  # A child of the worker may hold the link open.
                raise WorkerEnded
            if self._hang is None and (hang := self._find_hang()):
                self._hang = hang
                self._process.kill()
        try:
            return receive(self._link, kind)
        except (EOFError, OSError):
            raise WorkerEnded from None

    def scrape(self) -> str:
        """Its metrics, or nothing if it does not answer."""
        with self._scraping, suppress(EOFError, OSError):
            while self._scrapes.poll():
                self._scrapes.recv_bytes()  # One that came too late.
            self._scrapes.send_bytes(b"")
            if self._scrapes.poll(_SCRAPE_SECONDS):
                return self._scrapes.recv_bytes().decode()
        return ""

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def finish(self) -> Ending:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_LEAST_SILENCE_SECONDS)
        self._process.kill()
        status, jobs = self._process.wait(), self._ledger.entries()
        self._link.close()
        with self._scraping:
            self._scrapes.close()
        if self._hang:
            return self._hang._replace(jobs=jobs)
        if status == -signal.SIGKILL:
            # By the kernel for lack of memory, or by a person. A model that ran is not at fault.
            return Ending("killed", "was killed", jobs, [job for job in jobs if not job.has_run])
        if status == DEVICE_LOST:
            return Ending("device", "lost its device", jobs, jobs)
        cause = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        return Ending("crash" if status else "exit", cause, jobs, jobs)

    def _find_hang(self) -> Ending | None:
        now, limits = time.monotonic(), self._limits
        if now - self._checked > _LEAST_SILENCE_SECONDS / 2:
            self._awake_since = now  # Both were paused, as in a frozen container.
        self._checked = now
        if now - self._awake_since < _LEAST_SILENCE_SECONDS and self._awake_since > self._born:
            return None
        jobs = self._ledger.entries()
        if jobs and (first := min(jobs)).deadline + _GRACE_SECONDS < now:
            return _hang(first, jobs, limits)
        # Native code may keep the interpreter to itself during a job, but not between jobs.
        last_beat = self._ledger.last_beat()
        patience = limits.run_seconds if last_beat else limits.prepare_seconds
        silence = now - max(last_beat, self._born)
        if not jobs and silence > max(patience, _LEAST_SILENCE_SECONDS):
            return Ending("hang", f"was silent for {silence:.0f} s", [], [])
        return None


def _hang(late: Entry, jobs: list[Entry], limits: Limits) -> Ending:
    def start(job: Entry) -> float:
        return job.deadline - (limits.run_seconds if job.is_run else limits.prepare_seconds)

    name = "run_seconds" if late.is_run else "prepare_seconds"
    # A hung GPU holds up all that begins afterwards.
    earlier = [job for job in jobs if start(job) <= start(late)]
    return Ending("hang", f"hung past the limit {name}={getattr(limits, name):g}", jobs, earlier)
