"""Keeps one worker running."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from nndriver.errors import DriverError, ErrorStatus, as_driver_error
from nndriver.server.settings import RESTART_WAIT_SECONDS
from nndriver.server.supervision.child import ChildEnded
from nndriver.server.supervision.child_supervisor import ChildSupervisor
from nndriver.server.supervision.crash_history import CrashHistory, WorkerExit
from nndriver.server.supervision.messages import (
    Assignment,
    Draining,
    Listening,
    Ready,
    Started,
    WorkerConfig,
)
from nndriver.server.supervision.process import WorkerProcess

_SHOWN_DIGITS = 12

Assign = Callable[[Started], tuple[Assignment, Sequence[socket.socket]]]
"""Gives a worker that has started its assignment, and the sockets to accept from."""

_log = logging.getLogger(__name__)


class WorkerSupervisor(ChildSupervisor[WorkerProcess]):
    """Each new worker is told what the exits of earlier ones showed."""

    role = "worker"

    def __init__(
        self,
        config: WorkerConfig,
        environment: Mapping[str, str],
        assign: Assign,
        history: CrashHistory,
        may_log: threading.Event,
    ) -> None:
        self._config, self._environment, self._assign = config, environment, assign
        self._history, self._may_log = history, may_log
        self.is_listening = False
        self.is_ready = False
        """The worker listens, and has loaded its named models."""
        self.down_since: float | None = None
        """When the last worker stopped listening, unless another listens by now."""
        self._last_ready: float | None = None
        self.restarts = dict.fromkeys(("crash", "hang", "killed", "device", "exit"), 0)
        self.first_listening: Future[Started] = Future()
        super().__init__(config.number)

    @property
    def is_awaited(self) -> bool:
        """Whether new connections should wait for this worker, if no other is ready.

        On the first start they need only a worker that listens, so that it can report its health.
        """
        if self._last_ready is None:
            return not self.is_listening
        return time.monotonic() - self._last_ready < RESTART_WAIT_SECONDS

    def load(self) -> tuple[int, ...]:
        """The worker with the least gets the next connection."""
        return (process.count_sockets() if (process := self._process) else 0,)

    def scrape(self) -> str:
        """The worker's metrics in Prometheus's format, if it is there to answer."""
        process = self._process
        return process.scrape() if process and process.has_listened else ""

    def ask_to_stop(self, number: int = signal.SIGTERM) -> None:
        super().ask_to_stop(number)
        self.is_ready = False

    def _give_up(self, cause: Exception) -> bool:
        if is_first := not self._config.is_restart:
            for each in (self.first_listening, self.first_ready):
                if not each.done():
                    each.set_exception(as_driver_error(cause))
        return is_first

    def _run_one(self) -> bool:
        self._process = process = WorkerProcess(self._config, self._environment)
        was_ready = False
        try:
            if self._stopping.is_set():
                process.signal(signal.SIGKILL)
            with suppress(ChildEnded):
                self._start(process)
                was_ready = True
                process.receive(Draining)
                self._mark_down()
                process.receive(Draining)  # Nothing more comes, but this still ends a hang.
        finally:
            self._mark_down()
            ended, self._process = process.finish(), None
        if not self._stopping.is_set():
            self._record_exit(ended)
        return was_ready

    def _start(self, process: WorkerProcess) -> None:
        started = process.receive(Started)
        assignment, listeners = self._assign(started)
        process.send(assignment, listeners)
        process.receive(Listening)
        process.receive_placeholders(assignment.listeners)
        self.is_listening, self.down_since = True, None
        if not self.first_listening.done():
            self.first_listening.set_result(started)
        process.receive(Ready)
        self.is_ready = not self._stopping.is_set()
        if self.first_ready.done():
            _log.info("a new worker is ready", extra={"worker": self.number, "pid": process.pid})
        else:
            # So that a GPU which fails to come back is not quietly replaced by the CPU.
            self._config = replace(self._config, compute=",".join(started.devices), is_restart=True)
            self.first_ready.set_result(None)
        self._may_log.wait()
        process.send(Ready())

    def _mark_down(self) -> None:
        if self.is_ready:
            self._last_ready = time.monotonic()
        if self.is_listening:
            self.down_since = time.monotonic()
        self.is_ready = self.is_listening = False

    def _record_exit(self, ended: WorkerExit) -> None:
        if not self._config.is_restart and not ended.suspects:
            message = f"the worker {ended.description} while it was starting"
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message)
        before, verdicts = self._config.verdicts, self._history.record(ended)
        self._config = replace(self._config, verdicts=verdicts)
        self.restarts[ended.kind] += 1
        models = sorted(each[:_SHOWN_DIGITS] for each in verdicts.interrupted)
        details = {"worker": self.number, "models": models}
        _log.error("the worker %s", ended.description, extra=details)
        for model in verdicts.refused.keys() - before.refused.keys():
            _log.error("a model is refused from now on", extra={"model": model[:_SHOWN_DIGITS]})
