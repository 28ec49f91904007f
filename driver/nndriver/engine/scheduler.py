"""Decides which of the waiting runs goes next."""

import math
import threading
import time
import weakref
from bisect import insort
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from nndriver import limits
from nndriver.backend.context import Terms, current, missed_deadline
from nndriver.errors import as_driver_error

_CHECK_SECONDS = 0.05  # How soon a waiting run notices that its caller or its time has gone.
_CHECKS_A_SECOND = 500

_Result = TypeVar("_Result")


def pause(terms: Terms, waiting: int) -> float:
    """Until a waiting call next looks for its caller. In a crowd, each looks more rarely."""
    longest = max(_CHECK_SECONDS, waiting / _CHECKS_A_SECOND)
    return max(min(longest, terms.deadline - time.monotonic()), 0)


def check_queue_length(length: int) -> None:
    limits.check("queue_length", length, "this client's waiting calls", transient=True)


@dataclass(eq=False)
class _Waiter:
    terms: Terms
    start: Callable[[], object]
    expire: Callable[[], object] | None = None
    """For one that has a deadline, and no thread of its own to notice it."""


class Scheduler:
    """Clients take turns. Within one client, a higher priority goes first, then the oldest."""

    def __init__(self, concurrent_runs: int) -> None:
        self._limit = concurrent_runs
        self.running = 0
        self._lock = threading.Lock()
        self._queues: dict[Hashable, list[_Waiter]] = {}
        """The first client is the next."""
        self._threads = ThreadPoolExecutor(concurrent_runs, "nndriver-run")
        self._is_watching = False

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(map(len, self._queues.values()))

    def run(self, terms: Terms, work: Callable[[], _Result]) -> _Result:
        """On this thread, when its turn comes."""
        with self._lock:
            if is_free := self.running < self._limit:
                self.running += 1
        if not is_free:
            self._wait(terms)
        return self._use_turn(terms, work)

    def submit(self, terms: Terms, work: Callable[[], _Result]) -> Future[_Result]:
        """On another thread. It holds none while it waits."""
        future: Future[_Result] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return self._end_turn()
            try:
                result = self._use_turn(terms, work)
            except Exception as error:
                future.set_exception(as_driver_error(error))
            else:
                future.set_result(result)

        def withdraw(done: Future[_Result]) -> None:
            if done.cancelled() and (waiting := if_waiting()) and self._withdraw(waiting):
                done.set_running_or_notify_cancel()

        def expire() -> None:
            if future.set_running_or_notify_cancel():
                future.set_exception(missed_deadline())

        has_deadline = terms.deadline < math.inf
        waiter = _Waiter(terms, lambda: self._threads.submit(run), expire if has_deadline else None)
        if_waiting = weakref.ref(waiter)  # Or a kept future would keep its model and inputs.
        future.add_done_callback(withdraw)
        self._enqueue(waiter)
        return future

    def _use_turn(self, terms: Terms, work: Callable[[], _Result]) -> _Result:
        guard, outer = terms.guard, current.terms
        if guard:
            guard.begin(terms)
        try:
            current.terms = terms
            terms.check()
            return work()
        except Exception as cause:
            if guard:
                guard.failed(cause)
            raise
        finally:
            current.terms = outer
            if guard:
                guard.end(terms)
            self._end_turn()

    def _wait(self, terms: Terms) -> None:
        started = threading.Event()
        waiter = _Waiter(terms, started.set)
        self._enqueue(waiter)
        try:
            while not started.wait(pause(terms, self.waiting)):
                terms.check()
        except BaseException:
            if not self._withdraw(waiter):
                self._end_turn()
            raise

    def _enqueue(self, waiter: _Waiter) -> None:
        with self._lock:
            if self.running >= self._limit:
                if waiter.expire and not self._is_watching:
                    threading.Thread(None, self._watch, "nndriver-deadlines", daemon=True).start()
                    self._is_watching = True
                client = waiter.terms.client
                if client is not None:  # A program's own calls may wait in any number.
                    check_queue_length(len(self._queues.get(client, ())) + 1)
                queue = self._queues.setdefault(client, [])
                return insort(queue, waiter, key=lambda each: -each.terms.priority)
            self.running += 1
        waiter.start()

    def _watch(self) -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            with self._lock:
                watched = [each for queue in self._queues.values() for each in queue if each.expire]
                if not watched:
                    self._is_watching = False
                    return
            for each in watched:
                if each.expire and time.monotonic() >= each.terms.deadline and self._withdraw(each):
                    each.expire()

    def _withdraw(self, waiter: _Waiter) -> bool:
        """False if its turn has already come."""
        with self._lock:
            queue = self._queues.get(waiter.terms.client, [])
            if waiter not in queue:
                return False
            queue.remove(waiter)
            if not queue:
                del self._queues[waiter.terms.client]
            return True

    def _end_turn(self) -> None:
        with self._lock:
            if not self._queues:
                self.running -= 1
                return
            client = next(iter(self._queues))
            queue = self._queues.pop(client)
            waiter = queue.pop(0)
            if queue:
                self._queues[client] = queue
        waiter.start()
