"""Threads for calls, which go again when the load does."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

IDLE_SECONDS = 2.0

_Job = Callable[[], None]


class Threads:
    """As much of an executor as gRPC uses. The standard one keeps every thread that it made."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._count = 0
        self._lock = threading.Lock()
        self._finished = threading.Condition(self._lock)
        self._idle: list[SimpleQueue[_Job]] = []
        self._backlog: deque[_Job] = deque()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        job = partial(_settle, future, function, arguments)
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)  # The latest is still warm, and the others can expire.
            elif self._count >= self._most or not self._start(job):
                self._backlog.append(job)
        return future

    def wait_until_idle(self, timeout: float) -> None:
        with self._finished:
            self._finished.wait_for(lambda: len(self._idle) == self._count, timeout)

    def _start(self, job: _Job) -> bool:
        inbox: SimpleQueue[_Job] = SimpleQueue()
        inbox.put(job)
        try:
            threading.Thread(None, self._work, "nndriver", (inbox,), daemon=True).start()
        except RuntimeError:  # The system has no more. Raising would end gRPC's own loop.
            return False
        self._count += 1
        return True

    def _work(self, inbox: SimpleQueue[_Job]) -> None:
        while True:
            with suppress(Empty):
                inbox.get(timeout=IDLE_SECONDS)()
                self._ask_for_work(inbox)
                continue
            with self._lock:
                if inbox.empty():
                    self._idle.remove(inbox)
                    self._count -= 1
                    return

    def _ask_for_work(self, inbox: SimpleQueue[_Job]) -> None:
        with self._lock:
            if self._backlog:
                inbox.put(self._backlog.popleft())
                return
            self._idle.append(inbox)
            if len(self._idle) == self._count:
                self._finished.notify_all()


def _settle(future: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
