"""One worker's process, as its supervisor sees it."""

import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from nndriver.limits import Limits
from nndriver.server.monitoring.ledger import LEDGER_BYTES, Entry, Ledger
from nndriver.server.supervision.child import LEAST_SILENCE_SECONDS, ChildProcess, describe_exit
from nndriver.server.supervision.crash_history import WorkerExit
from nndriver.server.supervision.messages import WorkerConfig

DEVICE_LOST = 70
"""The exit status of a worker whose device no longer works."""
END_STREAMS = signal.SIGUSR1
"""Tells a worker that its fronts are draining."""
_GRACE_SECONDS = 1.0  # Lets a model's loop notice its time limit, and end by itself.
_SCRAPE_SECONDS = 2.0


class WorkerProcess(ChildProcess):
    """Starts a worker, and finds out from its ledger whether it hangs."""

    def __init__(self, config: WorkerConfig, environment: Mapping[str, str]) -> None:
        self._limits = config.settings.limits
        self._scrapes, scrapes = Pipe()
        descriptor = os.memfd_create("ledger")
        with scrapes, os.fdopen(descriptor, "rb"):
            os.ftruncate(descriptor, LEDGER_BYTES)
            self._ledger = Ledger(descriptor)
            inherited = scrapes.fileno(), descriptor
            super().__init__("nndriver.server.supervision.worker", inherited, environment)
        self._started_at = self._checked = self._awake_since = time.monotonic()
        self._hang: WorkerExit | None = None
        self._scraping = threading.Lock()
        self.send(config)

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

    def finish(self) -> WorkerExit:
        """Makes sure that the worker has ended, frees what it used, and says how it ended."""
        status, jobs = self.reap(), self._ledger.entries()
        with self._scraping:
            self._scrapes.close()
        if self._hang:
            return self._hang._replace(jobs=jobs)
        if status == -signal.SIGKILL:
            # By the kernel for lack of memory, or by a person. A model that ran is not at fault.
            return WorkerExit(
                "killed", "was killed", jobs, [job for job in jobs if not job.has_run]
            )
        if status == DEVICE_LOST:
            return WorkerExit("device", "lost its device", jobs, jobs)
        return WorkerExit("crash" if status else "exit", describe_exit(status), jobs, jobs)

    def _is_hung(self) -> bool:
        self._hang = self._hang or self._find_hang()
        return self._hang is not None

    def _find_hang(self) -> WorkerExit | None:
        now, limits = time.monotonic(), self._limits
        if now - self._checked > LEAST_SILENCE_SECONDS / 2:
            self._awake_since = now  # This process was paused too, as in a frozen container.
        self._checked = now
        if now - self._awake_since < LEAST_SILENCE_SECONDS and self._awake_since > self._started_at:
            return None
        jobs = self._ledger.entries()
        if jobs and (first := min(jobs)).deadline + _GRACE_SECONDS < now:
            return _overdue(first, jobs, limits)
        # Native code may hold the GIL during a job, so the heartbeat counts only between jobs.
        last_beat = self._ledger.last_beat()
        patience = limits.run_seconds if last_beat else limits.prepare_seconds
        silence = now - max(last_beat, self._started_at)
        if not jobs and silence > max(patience, LEAST_SILENCE_SECONDS):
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
