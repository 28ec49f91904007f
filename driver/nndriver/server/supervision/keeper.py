"""Keeps one worker running."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from nndriver.errors import DriverError, ErrorStatus, as_driver_error
from nndriver.server.supervision.blame import Blame, Ending
from nndriver.server.supervision.messages import Listening, Order, Post, Ready, Started
from nndriver.server.supervision.process import WorkerEnded, WorkerProcess
from nndriver.transport.address import Address

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10.0
_SHOWN_DIGITS = 12

_log = logging.getLogger(__name__)


class Keeper:
    """The first start must succeed. After that it never gives up."""

    def __init__(
        self,
        order: Order,
        environment: Mapping[str, str],
        find_post: Callable[[Started], Post],
        blame: Blame,
        may_log: threading.Event,
    ) -> None:
        self.number = order.number
        self._order, self._environment, self._find_post = order, environment, find_post
        self._blame, self._may_log = blame, may_log
        self._post: Post | None = None
        self._stopping = threading.Event()
        self.process: WorkerProcess | None = None
        self.address: Address | None = None
        """While the worker listens."""
        self.is_ready = False
        self.down_since: float | None = None
        """When the last worker that listened ended, unless there is another by now."""
        self.restarts = dict.fromkeys(("crash", "hang", "killed", "device", "exit"), 0)
        self.first_listening: Future[tuple[Started, Address]] = Future()
        self.first_ready: Future[None] = Future()
        self._thread = threading.Thread(None, self._keep, "nndriver-keeper", daemon=True)
        self._thread.start()

    def ask_to_stop(self) -> None:
        self._stopping.set()
        self.is_ready = False
        if process := self.process:
            # A worker that is still warming up has nothing to finish.
            process.signal(signal.SIGTERM if self.first_ready.done() else signal.SIGKILL)

    def wait_until_stopped(self, timeout: float) -> None:
        self._thread.join(timeout)
        if process := self.process:
            process.signal(signal.SIGKILL)
        self._thread.join()

    def _keep(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                was_ready = self._see_one_through()
            except Exception as cause:
                if not self._order.is_restart:
                    for each in (self.first_listening, self.first_ready):
                        if not each.done():
                            each.set_exception(as_driver_error(cause))
                    return
                was_ready = False
                _log.error("a worker cannot start: %s", cause, extra={"worker": self.number})
            longer = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            pause = 0.0 if was_ready else longer

    def _see_one_through(self) -> bool:
        """Whether it became ready."""
        self.process = process = WorkerProcess(self._order, self._environment)
        was_ready = False
        try:
            if self._stopping.is_set():
                process.signal(signal.SIGKILL)
            with suppress(WorkerEnded):
                self._start(process)
                was_ready = True
                process.hear(Ready)  # It says nothing more.
        finally:
            if self.address:
                self.down_since = time.monotonic()
            self.is_ready, self.address = False, None
            ending, self.process = process.finish(), None
        if not self._stopping.is_set():
            self._note(ending)
        return was_ready

    def _start(self, process: WorkerProcess) -> None:
        started = process.hear(Started)
        post = self._post or self._find_post(started)
        process.tell(post)
        self.address, self.down_since = process.hear(Listening).address, None
        self._post = replace(post, address=self.address)
        if not self.first_listening.done():
            self.first_listening.set_result((started, self.address))
        process.hear(Ready)
        self.is_ready = not self._stopping.is_set()
        if self.first_ready.done():
            _log.info("a new worker is ready", extra={"worker": self.number, "pid": process.pid})
        else:
            # So that a GPU which fails to come back is not quietly replaced by the CPU.
            self._order = replace(self._order, compute=",".join(started.devices), is_restart=True)
            self.first_ready.set_result(None)
        self._may_log.wait()
        process.tell(Ready())

    def _note(self, ending: Ending) -> None:
        if not self._order.is_restart and not ending.accused:
            message = f"the worker {ending.cause} while it was starting"
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message)
        before, verdicts = self._order.verdicts, self._blame.judge(ending)
        self._order = replace(self._order, verdicts=verdicts)
        self.restarts[ending.kind] += 1
        models = sorted(each[:_SHOWN_DIGITS] for each in verdicts.interrupted)
        _log.error("the worker %s", ending.cause, extra={"worker": self.number, "models": models})
        for model in verdicts.refused.keys() - before.refused.keys():
            _log.error("a model is refused from now on", extra={"model": model[:_SHOWN_DIGITS]})
