"""One device's queue, and the threads that empty it. Every run goes through `submit` or `run`."""

import atexit
import logging
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext, suppress
from operator import attrgetter
from queue import Empty, SimpleQueue
from time import perf_counter_ns
from typing import Any, Protocol

from nndriver.backend.context import cancelled
from nndriver.engine.admission import admit
from nndriver.engine.batching import gather_steps, run_as_batch
from nndriver.engine.execution import run_alone, run_steps
from nndriver.engine.queue import RequestQueue, are_alike
from nndriver.engine.request import Request
from nndriver.engine.rows import join_when_done
from nndriver.engine.step_batches import LEAST_STREAMS, StepBatches
from nndriver.engine.turns import Turns
from nndriver.errors import DriverError, detached, missed_deadline
from nndriver.forking import new_lock, notify_after_fork

IDLE_SECONDS = 2.0
"""After this, a thread with nothing to do ends."""
_EXPIRY_SECONDS = 0.02
_INTERRUPTED_EXIT_SECONDS = 0.5

_log = logging.getLogger(__name__)

_Worker = SimpleQueue[None]
"""A thread that runs requests, known by the queue on which it sleeps."""


class RequestSource(Protocol):
    """Requests that workers fetch between runs, since waking a thread can cost more than a run."""

    def poll(self) -> list[Request]:
        """Those that have arrived. It does not wait."""

    def wait(self, running: Sized, news: Sized) -> bool:
        """Until there may be something to poll, or there is `news`. False if none is expected."""

    def expect(self, count: int, seconds: float) -> float:
        """Waits briefly for one of so many. Gives how long the caller may then sleep."""

    def pause(self) -> None:
        """No worker will poll for a while, so it must submit its requests by itself."""


class Scheduler:
    def __init__(self, concurrent_runs: int) -> None:
        self._limit = concurrent_runs
        self._lock = new_lock()
        self.source: RequestSource | None = None
        self.observer: Callable[[Request, DriverError | None], None] | None = None
        """Sees every request that is done, refused ones too."""
        self.after_fork()
        notify_after_fork(self)
        _schedulers.add(self)

    def after_fork(self) -> None:
        """A child has no workers, and its parent's requests are not its to run."""
        self._queue = RequestQueue()
        self._turns = Turns(self._limit)
        self._workers: set[_Worker] = set()
        self._searching: set[_Worker] = set()
        """Those that will look at the queue before they sleep."""
        self._sleeping: list[_Worker] = []
        self._news: list[None] = []
        """Not empty if the queue has something for a searching worker."""
        self._expiry: threading.Thread | None = None

    @property
    def running(self) -> int:
        return len(self._turns.running)

    @property
    def is_idle(self) -> bool:
        """Every worker is asleep, and no caller's thread is running a request."""
        return len(self._workers) <= len(self._sleeping) and not (self._searching or self.running)

    @property
    def waiting(self) -> int:
        with self._lock:
            return len(self._queue.requests())

    def submit(self, request: Request) -> None:
        """Returns at once. `request.done` is called in every case, also for a refusal."""
        if self._admit(request):
            with self._lock:
                self._enqueue(request)
                self._wake_worker_for(request)

    def run(self, request: Request) -> list[Any]:
        """Submits and waits. If nothing else is waiting, the run is done on this thread."""
        try:
            if self._admit(request):
                with self._lock:
                    must_queue = self._queue.clients or (request.state and request.state.rows)
                    if not (starts_now := not must_queue and self._turns.try_start(request)):
                        done: SimpleQueue[Request] = SimpleQueue()
                        request.done = done.put
                        self._enqueue(request)
                        self._wake_worker_for(request)
                if starts_now:
                    run_alone(request)
                    self._end(request, wakes_worker=True)
                    if self.observer:
                        self.observer(request, request.error)
                else:
                    done.get()
        except BaseException:  # Ctrl-C, which can arrive between any two lines.
            self.cancel(request)
            if request.done is None:
                self._end(request, wakes_worker=True)
            raise
        return request.outputs if request.error is None else request.result()

    def run_together(self, steps: Sequence[Request]) -> None:
        """As `run` for a step of each of several streams, but it leaves errors in the requests."""
        requests: list[Request] = []
        try:
            requests = [*filter(self._admit, steps)]
            with self._lock:
                # An interrupt on this thread ends every stream of the batch, so none is another's.
                starts_now = _fill_their_rows(requests) and self._skip_queue(requests)
                if not starts_now:
                    done: SimpleQueue[Request] = SimpleQueue()
                    for request in requests:
                        request.done = done.put
                        self._enqueue(request)
                    self._wake_worker()
            if starts_now and (batches := requests[0].model.steps):
                with batches.running:
                    alone = run_steps(requests, batches)
                self._finish_steps(requests, alone)
                self._end(requests[0], wakes_worker=True)
            else:
                for _ in requests:
                    done.get()
        except BaseException:
            for request in requests:
                self.cancel(request)
            self._end(*(x for x in requests if x.done is None), wakes_worker=True)
            raise

    def cancel(self, request: Request) -> None:
        """A waiting request leaves the queue. One that runs stops at its next loop turn."""
        request.is_cancelled = True
        for part in request.parts:
            self.cancel(part)
        with self._lock:
            was_waiting = self._queue.remove(request)
        if was_waiting:
            request.error = cancelled()
            self._finish(request)

    def withdraw(
        self, matches: Callable[[Request], bool], error: Callable[[], DriverError]
    ) -> None:
        """Fails the waiting requests that match."""
        with self._lock:
            requests = [x for x in self._queue.requests() if matches(x) and self._queue.remove(x)]
        for request in requests:
            request.error = error()
            self._finish(request)

    def end_turn(self, request: Request) -> None:
        """For a `done` that may take long, so that the queue does not wait for it."""
        self._end(request, wakes_worker=True)

    def shut_down(self, is_interrupted: bool) -> None:
        """Before Python exits, since a thread that is still inside a backend could crash it."""
        self.withdraw(lambda _: True, cancelled)
        end = time.monotonic() + _INTERRUPTED_EXIT_SECONDS if is_interrupted else math.inf
        while len(self._workers) > len(self._sleeping) and time.monotonic() < end:
            for request in [*self._turns.running] * is_interrupted:
                request.is_cancelled = True
            time.sleep(0.001)

    # A batch that is being gathered sees the queue through the next four methods.

    def take_rows(self, like: Request, most: int) -> Sequence[Request]:
        arrivals = self._arrivals()
        with self._lock:
            if not self._queue.clients and len(arrivals) <= most and are_alike(like, *arrivals):
                return arrivals
            for request in arrivals:
                self._enqueue(request)
            taken = self._queue.take(like, most)
            self._wake_worker()
        return taken

    def take_steps(self, like: Request) -> Sequence[Request]:
        model, queue, arrivals, taken = like.model, self._queue, self._arrivals(), []
        with self._lock:
            for request in arrivals:
                if not queue.clients and request.model is model and self._turns.try_join(request):
                    taken.append(request)
                else:
                    self._enqueue(request)
            if queue.clients:
                for request in filter(self._turns.try_join, queue.steps_of(model)):
                    queue.remove(request)
                    taken.append(request)
            if queue.clients:
                self._wake_worker()
        return taken

    def await_steps(self, steps: StepBatches, seconds: float) -> None:
        if self.source:
            seconds = self.source.expect(len(steps.awaited), seconds)
        steps.await_arrivals(seconds)

    def put_back(self, requests: list[Request]) -> None:
        with self._lock:
            self._queue.put_back(requests)
            self._wake_worker()

    def _arrivals(self) -> list[Request]:
        """The caller wakes a worker for those that it leaves."""
        return [*filter(self._admit, self.source.poll())] if self.source else []

    def _admit(self, request: Request) -> bool:
        """False if it is not to be queued: it was refused, or its rows were queued instead."""
        request.arrival_ns, request.while_compiling = perf_counter_ns(), self._compiling
        try:
            admit(request, self._queue)
        except Exception as cause:
            request.error, request.is_refused = detached(cause), True
            self._finish(request)
            return False
        if request.parts:
            join_when_done(request, self._finish)
            with self._lock:
                for part in request.parts:
                    self._enqueue(part)
                self._wake_worker()
            return False
        return True

    def _finish(self, request: Request) -> None:
        done, error, request.charge = request.done, request.error, None
        try:
            if done:
                request.done = _finished
                done(request)
            if self.observer:
                self.observer(request, error)
        except Exception:  # Or the rest of its batch would get no answer, and keep its turn.
            _log.exception("a request's callback failed")

    # The caller holds the lock in the next four methods.

    def _enqueue(self, request: Request) -> None:
        self._queue.add(request)
        if request.state and (steps := request.model.steps):
            steps.note_arrival(request.state)
        if request.deadline < math.inf and self._expiry is None:
            self._expiry = _start_thread("nndriver-deadlines", self._expire)

    def _skip_queue(self, requests: list[Request]) -> bool:
        """Starts them as one run, if they can be one and nothing waits."""
        if not requests or self._queue.clients:
            return False
        return self._turns.try_start_together(requests)

    def _wake_worker_for(self, request: Request) -> None:
        """None is needed for a step whose batch has a thread, which will look at the queue."""
        steps = request.model.steps
        if not (steps and steps.running.locked() and request.has_row):
            self._wake_worker()

    def _wake_worker(self) -> None:
        if self._searching:
            self._news[:] = [None]
        elif self._queue.clients and self._queue.peek(self._turns.can_start):
            if self._sleeping:
                (worker := self._sleeping.pop()).put(None)
            else:
                _start_thread("nndriver-run", self._work, worker := _Worker())
            self._searching.add(worker)

    def _end(self, *requests: Request, wakes_worker: bool) -> None:
        with self._lock:
            self._turns.end(requests)
            if wakes_worker and self._queue.clients:
                self._wake_worker()

    @contextmanager
    def _compiling(self, request: Request) -> Iterator[None]:
        """A run that meets new shapes gives up its turn meanwhile, so that others go on."""
        with self._lock:
            self._turns.running.discard(request)
            self._wake_worker()
        if self.source:
            self.source.pause()
        monitor = request.model.monitor
        try:
            with monitor.compiling(request) if monitor else nullcontext():
                yield
        finally:
            with self._lock:
                self._turns.running.add(request)

    def _expire(self) -> None:
        while True:
            time.sleep(_EXPIRY_SECONDS)
            now = time.monotonic()
            self.withdraw(lambda request: request.deadline <= now, missed_deadline)  # noqa: B023
            with self._lock:
                if all(request.deadline == math.inf for request in self._queue.requests()):
                    self._expiry = None
                    return

    def _work(self, worker: _Worker) -> None:
        self._workers.add(worker)
        try:
            while self._serve_next(worker) or self._sleep(worker):
                pass
        finally:
            self._searching.discard(worker)  # Or no other thread would ever be woken.
            self._workers.discard(worker)

    def _serve_next(self, worker: _Worker) -> bool:
        """False if nothing came."""
        source = self.source
        self._searching.add(worker)
        while not (requests := self._take(worker)):
            if (
                not source
                or self._is_needless()
                or not source.wait(self._turns.running, self._news)
            ):
                return False
        first = requests[0]
        batches = first.model.batches
        if batches and first.is_batchable and (len(requests) > 1 or batches.running.locked()):
            requests = run_as_batch(requests, batches, self)
        elif (steps := first.model.steps) and (len(requests) > 1 or self._may_batch(first, steps)):
            self._run_as_steps(requests, steps)
            requests = []
        else:
            if source and not (first.model.is_quick or first.model.is_batched):
                source.pause()
            run_alone(first)
        for request in requests:
            self._finish(request)
        self._end(first, wakes_worker=False)  # This thread looks at the queue next.
        return True

    def _is_needless(self) -> bool:
        """A batch's thread polls for itself, and another would only take the GIL from it."""
        return bool(self._queue.clients) and any(x.model.is_batched for x in [*self._turns.running])

    def _take(self, worker: _Worker) -> list[Request]:
        """The most urgent request that can start, with those that can be rows of its batch."""
        queue, requests = self._queue, self._arrivals()
        with self._lock:
            self._news.clear()
            if not self._skip_queue(requests):
                for request in requests:
                    self._enqueue(request)
                if not queue.clients or not (first := queue.peek(self._turns.can_start)):
                    return []
                requests = queue.take(first, first.most_rows)
                self._turns.try_start(requests[0])
            first = requests[0]
            if first.is_batchable and (batches := first.model.batches) and batches.untried:
                batches.note_demand(len(requests) + queue.count_like(first) + batches.last_size)
            self._searching.discard(worker)
            if queue.clients:
                self._wake_worker()
        return requests

    def _sleep(self, worker: _Worker) -> bool:
        """False if the thread should end."""
        with self._lock:
            if self._queue.clients and self._queue.peek(self._turns.can_start):
                return True
            self._searching.discard(worker)
            self._sleeping.append(worker)
        with suppress(Empty):
            worker.get(timeout=IDLE_SECONDS)
            return True
        with self._lock:
            if worker in self._sleeping:
                self._sleeping.remove(worker)
                return False
        worker.get()  # It was woken just too late. That wake-up must not cut its next sleep short.
        return True

    def _may_batch(self, first: Request, steps: StepBatches) -> bool:
        """Whether a stream's step is to be batched with others."""
        if not (first.state and first.is_batchable_step):
            return False
        if first.state.rows is None:
            with self._lock:
                running = sum([each.model is first.model for each in self._turns.running])
                streams = running + len(self._queue.steps_of(first.model))
                steps.note_demand(streams)
            return bool(steps.executables and (streams >= LEAST_STREAMS or steps.groups))
        return True

    def _run_as_steps(self, requests: list[Request], steps: StepBatches) -> None:
        """With the other steps that it gathers. The first keeps its turn."""
        with steps.running:
            gather_steps(requests, steps, self)
            with self._lock:
                steps.note_demand(len(requests) + len(self._queue.steps_of(requests[0].model)))
            alone = run_steps(requests, steps)
        self._finish_steps(requests, alone)

    def _finish_steps(self, requests: list[Request], alone: list[Request]) -> None:
        batched = [each for each in requests if each not in alone] if alone else requests
        # A caller that sleeps takes longest to send its next step.
        for request in sorted(batched, key=attrgetter("caller_spins")):
            self._finish(request)
        self._end(*(x for x in batched if x is not requests[0]), wakes_worker=False)
        for request in alone:
            run_alone(request)
            self._finish(request)
            if request is not requests[0]:
                self._end(request, wakes_worker=False)


def _fill_their_rows(steps: list[Request]) -> bool:
    """Whether they are the steps of all the streams of their batches."""
    groups = {each.state and each.state.rows for each in steps}
    return len(steps) > 1 and len(steps) == sum(rows.streams for rows in groups if rows)


def _finished(request: Request) -> None:
    """Takes the place of a `done` that has been called, and so frees what that referred to."""


def _start_thread(name: str, target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(None, target, name, arguments, daemon=True)
    thread.start()
    return thread


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


@atexit.register
def _shut_down() -> None:
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for scheduler in [*_schedulers]:
        scheduler.shut_down(is_interrupted)
