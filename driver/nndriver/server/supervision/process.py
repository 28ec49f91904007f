"""One worker's process, as its supervisor sees it."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import TypeVar

from nndriver.limits import Limits
from nndriver.server.access.inherited import wake
from nndriver.server.monitoring.ledger import LEDGER_BYTES, Entry, Ledger
from nndriver.server.supervision import messages
from nndriver.server.supervision.crash_history import WorkerExit
from nndriver.server.supervision.messages import WorkerConfig

DEVICE_LOST = 70
"""The exit status of a worker whose device no longer works."""
HEARTBEAT_SECONDS = SIGNAL_CHECK_SECONDS = 0.25
_CHECK_SECONDS = 0.25
_GRACE_SECONDS = 1.0  # Lets a model's loop notice its time limit, and end by itself.
_LEAST_SILENCE_SECONDS = 5.0
_SCRAPE_SECONDS = 2.0

_Message = TypeVar("_Message")


class WorkerEnded(Exception):
    """The worker ended before it sent the message that was awaited."""


class WorkerProcess:
    """Starts a worker, exchanges messages with it, and kills it if it hangs.

    Linux kills the worker when the thread that created this object ends.
    """

    def __init__(self, config: WorkerConfig, environment: Mapping[str, str]) -> None:
        self._limits = config.settings.limits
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
        self._started_at = self._checked = self._awake_since = time.monotonic()
        self._hang: WorkerExit | None = None
        self._scraping = threading.Lock()
        self._placeholders: list[socket.socket] = []
        self._waking = threading.Lock()
        self.send(config)

    @property
    def has_listened(self) -> bool:
        return bool(self._placeholders)

    def send(self, message: object, sockets: Iterable[socket.socket] = ()) -> None:
        with suppress(OSError):  # If the worker has ended, `receive` will notice.
            messages.send(self._link, message, sockets)

    def receive(self, kind: type[_Message]) -> _Message:
        """Waits for the next message, and meanwhile kills the worker if it hangs."""
        while not self._link.poll(_CHECK_SECONDS):
            if self._process.poll() is not None:  # A child of the worker may hold the link open.
                raise WorkerEnded
            if self._hang is None and (hang := self._find_hang()):
                self._hang = hang
                self._process.kill()
        try:
            return messages.receive(self._link, kind)
        except (EOFError, OSError):
            raise WorkerEnded from None

    def receive_placeholders(self, count: int) -> None:
        """The sockets through which `wake` reaches the worker's gRPC server."""
        try:
            descriptors = [messages.receive_descriptor(self._link) for _ in range(count)]
        except (EOFError, OSError):
            raise WorkerEnded from None
        self._placeholders = [socket.socket(fileno=each) for each in descriptors]

    def wake(self, listener: int) -> None:
        with self._waking:
            if self._placeholders:
                wake(self._placeholders[listener])

    def count_sockets(self) -> int:
        """Its connections, plus a few that every worker has."""
        with suppress(OSError):
            return sum(each.is_socket() for each in Path(f"/proc/{self.pid}/fd").iterdir())
        return 0

    def scrape(self) -> str:
        """Its metrics, or nothing if it does not answer."""
        with self._scraping, suppress(EOFError, OSError):
            while self._scrapes.poll():
                self._scrapes.recv_bytes()  # The late answer to an earlier scrape.
            self._scrapes.send_bytes(b"")
            if self._scrapes.poll(_SCRAPE_SECONDS):
                return self._scrapes.recv_bytes().decode()
        return ""

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def finish(self) -> WorkerExit:
        """Makes sure that the worker has ended, frees what it used, and says how it ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_LEAST_SILENCE_SECONDS)
        self._process.kill()
        status, jobs = self._process.wait(), self._ledger.entries()
        self._link.close()
        with self._scraping:
            self._scrapes.close()
        with self._waking:
            while self._placeholders:
                self._placeholders.pop().close()
        if self._hang:
            return self._hang._replace(jobs=jobs)
        if status == -signal.SIGKILL:
            # By the kernel for lack of memory, or by a person. A model that ran is not at fault.
            return WorkerExit(
                "killed", "was killed", jobs, [job for job in jobs if not job.has_run]
            )
        if status == DEVICE_LOST:
            return WorkerExit("device", "lost its device", jobs, jobs)
        cause = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        return WorkerExit("crash" if status else "exit", cause, jobs, jobs)

    def _find_hang(self) -> WorkerExit | None:
        now, limits = time.monotonic(), self._limits
        if now - self._checked > _LEAST_SILENCE_SECONDS / 2:
            self._awake_since = now  # This process was paused too, as in a frozen container.
        self._checked = now
        if (
            now - self._awake_since < _LEAST_SILENCE_SECONDS
            and self._awake_since > self._started_at
        ):
            return None
        jobs = self._ledger.entries()
        if jobs and (first := min(jobs)).deadline + _GRACE_SECONDS < now:
            return _overdue(first, jobs, limits)
        # Native code may hold the GIL during a job, so the heartbeat counts only between jobs.
        last_beat = self._ledger.last_beat()
        patience = limits.run_seconds if last_beat else limits.prepare_seconds
        silence = now - max(last_beat, self._started_at)
        if not jobs and silence > max(patience, _LEAST_SILENCE_SECONDS):
            return WorkerExit("hang", f"was silent for {silence:.0f} s", [], [])
        return None


def _overdue(late: Entry, jobs: list[Entry], limits: Limits) -> WorkerExit:
    def start(job: Entry) -> float:
        return job.deadline - (limits.run_seconds if job.is_run else limits.prepare_seconds)

    name = "run_seconds" if late.is_run else "prepare_seconds"
    # Jobs that began later are not suspects: a hung GPU holds them up too.
    earlier = [job for job in jobs if start(job) <= start(late)]
    return WorkerExit(
        "hang", f"hung past the limit {name}={getattr(limits, name):g}", jobs, earlier
    )
