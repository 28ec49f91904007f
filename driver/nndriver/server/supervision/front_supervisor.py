"""Keeps one front running, and knows how many connections it has."""

import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from nndriver.errors import DriverError, ErrorStatus, as_driver_error
from nndriver.server.settings import RESTART_WAIT_SECONDS
from nndriver.server.supervision.child import (
    CHECK_SECONDS,
    LEAST_SILENCE_SECONDS,
    ChildEnded,
    ChildProcess,
    describe_exit,
)
from nndriver.server.supervision.child_supervisor import ChildSupervisor
from nndriver.server.supervision.messages import FrontConfig, Heartbeat, Listening, Ready
from nndriver.server.supervision.worker_supervisor import WorkerSupervisor

_SUSPECT_SECONDS = 1.0
"""A front that has been silent for this long gets a connection only if no other can."""
_BURST_SECONDS = 0.5

_log = logging.getLogger(__name__)


class FrontProcess(ChildProcess):
    def __init__(self, config: FrontConfig) -> None:
        self.handover, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        """Carries the HTTP connections that the supervisor has accepted."""
        self.handover.setblocking(False)
        with theirs:
            super().__init__("nndriver.server.supervision.front", [theirs.fileno()], {})
        self._limits = config.limits
        self.silence = 0.0
        """Counted in checks and not by the clock, which goes on while a container is frozen."""

    def _is_hung(self) -> bool:
        self.silence += CHECK_SECONDS
        limits = self._limits
        patience = limits.run_seconds if self.has_listened else limits.prepare_seconds
        return self.silence > max(patience, LEAST_SILENCE_SECONDS)


class FrontSupervisor(ChildSupervisor[FrontProcess]):
    """To the dispatcher, a front is as ready as the worker behind it."""

    role = "front"

    def __init__(
        self,
        config: FrontConfig,
        listeners: Sequence[socket.socket],
        worker: WorkerSupervisor,
        may_log: threading.Event,
    ) -> None:
        self._config, self._listeners = config, listeners
        self._worker, self._may_log = worker, may_log
        self._is_up, self._down_since = False, time.monotonic()
        self._connections = self.restarts = 0
        self._last_given = -math.inf
        super().__init__(config.number)

    @property
    def is_listening(self) -> bool:
        return self._is_up and self._worker.is_listening

    @property
    def is_ready(self) -> bool:
        return self._is_up and self._worker.is_ready

    @property
    def is_awaited(self) -> bool:
        is_recent = time.monotonic() - self._down_since < RESTART_WAIT_SECONDS
        is_starting = not self._is_up and (is_recent or not self.first_ready.done())
        return is_starting or self._worker.is_awaited

    def load(self) -> tuple[int, ...]:
        """The front with the least gets the next connection.

        Connections that arrive together go to different fronts, whatever those have already. They
        are likely to be equally busy, while the count includes idle ones and some that have closed.
        """
        process = self._process
        is_suspect = process is None or process.silence >= _SUSPECT_SECONDS
        return is_suspect, time.monotonic() - self._last_given < _BURST_SECONDS, self._connections

    def wake(self, listener: int) -> None:
        self._count_connection()
        super().wake(listener)

    def hand_over(self, connection: socket.socket) -> bool:
        """Gives the front a copy of an HTTP connection. False if it cannot take one."""
        with suppress(OSError):
            if process := self._process:
                socket.send_fds(process.handover, [b"."], [connection.fileno()])
                self._count_connection()
                return True
        return False

    def _count_connection(self) -> None:
        self._connections += 1  # Until the next heartbeat says how many it really has.
        self._last_given = time.monotonic()

    def _run_one(self) -> bool:
        self._process = process = FrontProcess(self._config)
        try:
            if self._stopping.is_set():
                process.signal(signal.SIGKILL)
            with suppress(ChildEnded):
                self._follow(process)
        finally:
            self._mark_down()
            status, self._process = process.reap(), None
            process.handover.close()
        if not self._stopping.is_set():
            if not self.first_ready.done():
                message = f"a front {describe_exit(status)} while it was starting"
                raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message)
            self.restarts += 1
            _log.error("the front %s", describe_exit(status), extra={"front": self.number})
        return process.has_listened

    def _follow(self, process: FrontProcess) -> None:
        process.send(self._config, self._listeners)
        process.receive(Listening)
        process.receive_placeholders(len(self._listeners))
        may_log = False
        while True:
            heartbeat = process.receive(Heartbeat)
            self._connections, process.silence = heartbeat.sockets, 0
            if heartbeat.is_draining:
                self._mark_down()
            else:
                self._is_up = True
            if not self.first_ready.done():
                self.first_ready.set_result(None)
            if not may_log and (may_log := self._may_log.is_set()):
                process.send(Ready())

    def _mark_down(self) -> None:
        if self._is_up:
            self._is_up, self._down_since = False, time.monotonic()

    def _give_up(self, cause: Exception) -> bool:
        if is_first := not self.first_ready.done():
            self.first_ready.set_exception(as_driver_error(cause))
        return is_first
