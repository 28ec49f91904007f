"""Keeps one child process running."""

import logging
import signal
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Generic, TypeVar

from nndriver.server.supervision.child import ChildProcess

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10.0

_Process = TypeVar("_Process", bound=ChildProcess)

_log = logging.getLogger(__name__)


class ChildSupervisor(ABC, Generic[_Process]):
    """Starts a child and restarts it when it dies. Only a failed first start is fatal."""

    role: str
    """For logs."""

    def __init__(self, number: int) -> None:
        """It starts the first child, so a subclass calls it last."""
        self.number = number
        self._stopping = threading.Event()
        self._process: _Process | None = None
        self.first_ready: Future[None] = Future()
        self._thread = threading.Thread(None, self._run, "nndriver-supervisor", daemon=True)
        self._thread.start()

    def wake(self, listener: int) -> None:
        """Has the child accept what waits on the listening socket at that position."""
        if process := self._process:
            process.wake(listener)

    def ask_to_stop(self, number: int = signal.SIGTERM) -> None:
        self._stopping.set()
        if process := self._process:
            may_have_calls = self.first_ready.done() and process.has_listened
            process.signal(number if may_have_calls else signal.SIGKILL)

    def wait_until_stopped(self, timeout: float) -> None:
        self._thread.join(timeout)
        if process := self._process:
            process.signal(signal.SIGKILL)
        self._thread.join()

    @abstractmethod
    def _run_one(self) -> bool:
        """Starts a child and waits until it has ended. Gives whether it ever became ready."""

    @abstractmethod
    def _give_up(self, cause: Exception) -> bool:
        """After a failed start. If that is fatal, it tells those who wait for the first one."""

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                was_ready = self._run_one()
            except Exception as cause:
                if self._give_up(cause):
                    return
                was_ready = False
                _log.error(
                    "a %s cannot start: %s", self.role, cause, extra={self.role: self.number}
                )
            longer = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            pause = 0.0 if was_ready else longer
