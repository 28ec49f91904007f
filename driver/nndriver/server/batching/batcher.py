"""Forms the batches of one model. No request waits for another to arrive."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nndriver.backend.context import Guard, Terms
from nndriver.engine.scheduler import Scheduler, pause
from nndriver.model.types import Array
from nndriver.server.batching.riders import Queue, Rider, Run
from nndriver.server.batching.variants import Variants
from nndriver.server.monitoring import metrics
from nndriver.transport.threads import Threads

OVERLAP = 2
"""So many requests run as they come, since one's copies overlap another's kernels."""
_POLL_SECONDS = 50e-6

_threads = Threads(1024)

_log = logging.getLogger(__name__)


class Batcher:
    def __init__(
        self,
        variants: Variants,
        scheduler: Scheduler,
        guard: Guard,
        host_array: Callable[[Sequence[int], np.dtype[Any]], Array],
    ) -> None:
        self.variants, self.queue = variants, Queue()
        self._scheduler, self._guard, self._host_array = scheduler, guard, host_array
        self.present: list[None] = []
        """One for each request that waits or runs. A list counts without a lock."""
        self._lock, self._filling, self._running = (threading.Lock() for _ in range(3))
        self._drivers = 0
        self._spare_rows: list[list[Array]] = []

    def run(self, terms: Terms, inputs: Sequence[Any], alone: Run) -> list[Array]:
        """The inputs must be of the model's usual types and shapes."""
        present = self.present
        present.append(None)
        try:
            if len(present) > OVERLAP and (outputs := self._ride(Rider(terms, inputs, alone))):
                return outputs
            if metrics.is_on:
                metrics.BATCH_SIZE.observe(1)
            return self._scheduler.run(terms, alone)
        finally:
            present.pop()

    def serve(self, regular: Rider) -> bool:
        """For as long as it keeps asking. False if its last request is still to be answered."""
        self.present.append(None)
        try:
            return self._ride(regular) is not None
        finally:
            self.present.pop()

    def _ride(self, rider: Rider) -> list[Array] | None:
        self.variants.note_crowd(len(self.present))
        if self.variants.largest == 1 and self.variants.uses_cpu:
            return None
        rider.terms.check()
        with self._lock:
            self.queue.add(rider)
            self._call_driver()
        while not rider.regular and _is_wanted(rider.terms):
            if rider.wait(timeout=pause(rider.terms, self.queue.length)):
                return rider.outputs
        with self._lock:
            is_withdrawn = not rider.regular and self.queue.withdraw(rider)
        if not is_withdrawn:
            rider.wait()
        return rider.outputs

    def _call_driver(self) -> None:
        """With batches, a second one answers the last and fills the next while one runs."""
        if self._drivers < min(self.variants.largest, 2):
            self._drivers += 1
            _threads.submit(self._drive)

    def _drive(self) -> None:
        rows: list[Array] = []
        while self._is_needed(rows):
            riders: list[Rider] = []
            try:
                if self.variants.largest == 1:
                    self._run_next_alone(riders)
                elif size := self._fill(riders, rows):
                    self._answer(riders, self._run(size, rows, len(riders)))
            except Exception as cause:  # Each runs again by itself, so only one at fault fails.
                _log.debug("a batch failed: %s", cause)
                with self._lock:
                    for rider in riders:
                        self.queue.put_down(rider)
            if not riders and self.queue.regulars:
                time.sleep(_POLL_SECONDS)

    def _is_needed(self, rows: list[Array]) -> bool:
        with self._lock:
            if self.queue.length or self.queue.regulars:
                self._call_driver()
                return True
            self._drivers -= 1
            self._spare_rows += [rows] if rows else []
            return False

    def _run_next_alone(self, riders: list[Rider]) -> None:
        """One thread keeps a GPU busier than several, which mostly hand each other the GIL."""
        with self._lock:
            riders += self.queue.take(1)
        for rider in riders:
            self._answer(riders, [self._scheduler.run(rider.terms, rider.alone)])

    def _fill(self, riders: list[Rider], rows: list[Array]) -> int:
        """Until the batch before has run. It gives the size, and then holds `_running`; or 0."""
        most, has_turn = self.variants.largest, False
        with self._filling:
            try:
                while True:
                    has_turn = has_turn or self._running.acquire(blocking=False)
                    first = len(riders)
                    with self._lock:
                        riders += self.queue.take(most - first)
                    if not riders:
                        return 0
                    if not rows or len(rows[0]) < most:
                        rows[:] = self._take_rows(most, riders[0])
                    for row in range(first, len(riders)):
                        for array, given in zip(rows, riders[row].inputs, strict=True):
                            array[row] = given[0]
                    if has_turn:
                        size, has_turn = self._choose_size(riders), False
                        return size
                    if len(riders) == first:
                        polls = len(riders) < min(self.queue.regulars, most)
                        has_turn = self._running.acquire(timeout=_POLL_SECONDS if polls else -1)
            finally:
                if has_turn:
                    self._running.release()

    def _take_rows(self, count: int, example: Rider) -> list[Array]:
        with self._lock:
            spare = self._spare_rows.pop() if self._spare_rows else None
        if spare and len(spare[0]) >= count:
            return spare
        return [self._host_array((count, *x.shape[1:]), x.dtype) for x in example.inputs]

    def _choose_size(self, riders: list[Rider]) -> int:
        size = self.variants.size_for(len(riders))
        if len(riders) > size:
            with self._lock:
                self.queue.give_back(riders[size:])
            del riders[size:]
        return size

    def _run(self, size: int, rows: list[Array], used: int) -> list[list[Array]]:
        """Rows past those in use hold earlier requests, and their results go to nobody."""
        try:
            model, inputs = self.variants.models[size], [each[:size] for each in rows]
            terms = Terms(id(self), guard=self._guard)
            outputs = self._scheduler.run(terms, partial(model.run, inputs, None, None))
        finally:
            self._running.release()
        by_row = [each.reshape(size, len(each) // size, *each.shape[1:]) for each in outputs]
        return [[each[row] for each in by_row] for row in range(used)]

    def _answer(self, riders: list[Rider], outputs: list[list[Array]]) -> None:
        staying = []
        if metrics.is_on:
            metrics.BATCH_SIZE.observe(len(riders))
        for rider, own in zip(riders, outputs, strict=True):
            if rider.regular is None:
                rider.outputs = own
            elif rider.regular.answer(own):
                asked, rider.since, rider.outputs = rider.since, time.perf_counter(), []
                staying.append(rider)
                if metrics.is_on:
                    metrics.run_observer()(rider.since - asked)
        with self._lock:
            for rider in riders:
                (self.queue.keep if rider in staying else self.queue.put_down)(rider)


def _is_wanted(terms: Terms) -> bool:
    return time.monotonic() < terms.deadline and terms.is_wanted()
