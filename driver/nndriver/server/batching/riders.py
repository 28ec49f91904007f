"""Requests that wait for a batch, and the order in which they get a row."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from nndriver.backend.context import Terms
from nndriver.engine.scheduler import check_queue_length
from nndriver.model.types import Array

_IDLE_SECONDS = 0.005

Run = Callable[[], list[Array]]


class Regular(Protocol):
    """A burst that repeats its request. Serving it from the batch spares waking its own thread."""

    def answer(self, outputs: list[Array]) -> bool:
        """False if they were not delivered."""

    def asks_again(self) -> bool | None:
        """True takes its next request. None says that only its own thread can go on."""


class Rider:
    """Its thread sleeps until it is put down."""

    def __init__(
        self, terms: Terms, inputs: Sequence[Any], alone: Run, regular: Regular | None = None
    ) -> None:
        self.terms, self.inputs, self.alone, self.regular = terms, inputs, alone, regular
        self.outputs: list[Array] | None = None
        """None while its latest request has no answer."""
        self.since = time.perf_counter()
        """When it last asked or was answered."""
        asleep = threading.Lock()
        asleep.acquire()
        self.wait, self.put_down = asleep.acquire, asleep.release


class Queue:
    """Clients take turns. The caller holds a lock."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, deque[Rider]] = {}
        self._answered: list[Rider] = []
        self.regulars = 0
        self.length = 0

    def add(self, rider: Rider) -> None:
        check_queue_length(len(self._waiting.get(rider.terms.client, ())) + 1)
        self._append(rider)
        self.regulars += rider.regular is not None

    def withdraw(self, rider: Rider) -> bool:
        """False if it already has a row."""
        client = rider.terms.client
        if rider not in self._waiting.get(client, ()):
            return False
        self._waiting[client].remove(rider)
        self.length -= 1
        if not self._waiting[client]:
            del self._waiting[client]
        return True

    def take(self, most: int) -> list[Rider]:
        if self._answered:
            self._call_on_regulars()
        taken: list[Rider] = []
        while self._waiting and len(taken) < most:
            client = next(iter(self._waiting))
            riders = self._waiting.pop(client)
            taken.append(riders.popleft())
            if riders:
                self._waiting[client] = riders
        self.length -= len(taken)
        return taken

    def give_back(self, riders: list[Rider]) -> None:
        """They go first next time."""
        for rider in reversed(riders):
            own = self._waiting.pop(rider.terms.client, deque())
            own.appendleft(rider)
            self._waiting = {rider.terms.client: own, **self._waiting}
        self.length += len(riders)

    def keep(self, rider: Rider) -> None:
        """A regular that has been answered."""
        self._answered.append(rider)

    def put_down(self, rider: Rider) -> None:
        self.regulars -= rider.regular is not None
        rider.put_down()

    def _append(self, rider: Rider) -> None:
        self._waiting.setdefault(rider.terms.client, deque()).append(rider)
        self.length += 1

    def _call_on_regulars(self) -> None:
        now, answered, self._answered = time.perf_counter(), self._answered, []
        for rider in answered:
            if asks := rider.regular and rider.regular.asks_again():
                rider.outputs, rider.since = None, now
                self._append(rider)
            elif asks is None or now - rider.since > _IDLE_SECONDS:
                self.put_down(rider)
            else:
                self._answered.append(rider)
