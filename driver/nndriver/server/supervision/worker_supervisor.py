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
from nndriver.server.supervision.crash_history import CrashHistory, WorkerExit
from nndriver.server.supervision.messages import (
    Assignment,
    Draining,
    Listening,
    Ready,
    Started,
    WorkerConfig,
)
from nndriver.server.supervision.process import WorkerEnded, WorkerProcess

CONNECTION_WAIT_SECONDS = 10.0  # Less than the 20 after which gRPC's clients give up connecting.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10.0
_SHOWN_DIGITS = 12

Assign = Callable[[Started], tuple[Assignment, Sequence[socket.socket]]]
"""Gives a worker that has started its assignment, and the sockets to accept from."""

_log = logging.getLogger(__name__)


class WorkerSupervisor:
    """Starts a worker and restarts it when it dies. Only a failed first start is fatal."""

    def __init__(
        self,
        config: WorkerConfig,
        environment: Mapping[str, str],
        assign: Assign,
        history: CrashHistory,
        may_log: threading.Event,
    ) -> None:
        self.number = config.number
        self._config, self._environment, self._assign = config, environment, assign
        self._history, self._may_log = history, may_log
        self._stopping = threading.Event()
        self._process: WorkerProcess | None = None
        self.is_listening = False
        self.is_ready = False
        """The worker listens, and has loaded its named models."""
        self.down_since: float | None = None
        """When the last worker stopped listening, unless another listens by now."""
        self._last_ready: float | None = None
        self.restarts = dict.fromkeys(("crash", "hang", "killed", "device", "exit"), 0)
        self.first_listening: Future[Started] = Future()
        self.first_ready: Future[None] = Future()
        self._thread = threading.Thread(None, self._run, "nndriver-supervisor", daemon=True)
        self._thread.start()

    @property
    def is_awaited(self) -> bool:
        """Whether new connections should wait for this worker, if no other is ready.

        On the first start they need only a worker that listens, so that it can report its health.
        """
        if self._last_ready is None:
            return not self.is_listening
        return time.monotonic() - self._last_ready < CONNECTION_WAIT_SECONDS

    def wake(self, listener: int) -> None:
        """Has the worker accept what waits on the listening socket at that position."""
        if process := self._process:
            process.wake(listener)

    def count_sockets(self) -> int:
        return process.count_sockets() if (process := self._process) else 0

    def scrape(self) -> str:
        """The worker's metrics in Prometheus's format, if it is there to answer."""
        process = self._process
        return process.scrape() if process and process.has_listened else ""

    def ask_to_stop(self) -> None:
        self._stopping.set()
        self.is_ready = False
        if process := self._process:
            may_have_calls = self.first_ready.done() and process.has_listened
            process.signal(signal.SIGTERM if may_have_calls else signal.SIGKILL)

    def wait_until_stopped(self, timeout: float) -> None:
        self._thread.join(timeout)
        if process := self._process:
            process.signal(signal.SIGKILL)
        self._thread.join()

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                was_ready = self._run_one_worker()
            except Exception as cause:
                if not self._config.is_restart:
                    for each in (self.first_listening, self.first_ready):
                        if not each.done():
                            each.set_exception(as_driver_error(cause))
                    return
                was_ready = False
                _log.error("a worker cannot start: %s", cause, extra={"worker": self.number})
            longer = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            pause = 0.0 if was_ready else longer

    def _run_one_worker(self) -> bool:
        """Starts a worker and waits until it has ended. Gives whether it ever became ready."""
        self._process = process = WorkerProcess(self._config, self._environment)
        was_ready = False
        try:
            if self._stopping.is_set():
                process.signal(signal.SIGKILL)
            with suppress(WorkerEnded):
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
