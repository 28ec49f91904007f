"""Lets the engine's workers fetch requests straight from the slots that are in steady use.

A client that has just been answered often asks again within microseconds. Waking a thread for that
would take longer than a small model runs.
"""

import threading
import time
from collections.abc import Sized

from nndriver.engine.request import Request
from nndriver.server.frontends.shared_memory.notifier import Notifier
from nndriver.server.frontends.shared_memory.slot import Awake
from nndriver.transport.slot import CLIENT, INTERRUPTED_SECONDS, SPIN_SECONDS, SpinBackoff, relax

_BUSY_POLL_SECONDS = 50e-6
_LOOK_SECONDS = 0.002
"""Between looks for slots that have been idle too long."""


class SlotPoller:
    """The scheduler's `RequestSource`."""

    def __init__(self) -> None:
        self.awake: Awake = {}
        self.due: dict[Notifier, None] = {}
        """Of the fronts that have been answered since the last poll."""
        self.fronts_backoff = SpinBackoff()
        """One for all their slots, since any of them may carry the next request."""
        self._was_polled, self._next_look = False, 0.0
        self._waiter = threading.Lock()

    def poll(self) -> list[Request]:
        self._was_polled = True
        if self.due:
            self._notify_fronts()
        requests = []
        for slot in [*self.awake]:
            if slot.words[CLIENT] in slot.awaited and (request := slot.poll()):
                slot.backoff.succeeded()
                requests.append(request)
        return requests

    def wait(self, running: Sized, news: Sized) -> bool:
        if not self.awake or not self._waiter.acquire(False):
            return False
        try:
            # While there are runs, a spin would take the GIL from them at each of their steps.
            if running or not self._spin_or_let_sleep(running, news):
                time.sleep(_BUSY_POLL_SECONDS)
                self._put_idle_to_sleep()
            return True
        finally:
            self._waiter.release()

    def expect(self, count: int, seconds: float) -> float:
        if not self.awake:
            return seconds
        # With fewer slots, some requests come through the event loop, which needs the GIL.
        if len(self.awake) >= count and self._spin(min(seconds, SPIN_SECONDS)):
            return 0.0
        return min(seconds, _BUSY_POLL_SECONDS)

    def pause(self) -> None:
        for slot in [*self.awake]:
            slot.sleep()

    def sweep(self) -> None:
        """Call it every few milliseconds while slots are awake."""
        if not self._was_polled:  # A run that was expected to be short is not.
            self._notify_fronts()
            self.pause()
        self._was_polled = False
        self._put_idle_to_sleep()

    def _put_idle_to_sleep(self) -> None:
        if (now := time.perf_counter()) < self._next_look:
            return
        self._next_look = now + _LOOK_SECONDS
        for slot, answered in [*self.awake.items()]:
            if now - answered > slot.busy_awake_seconds:
                slot.sleep()

    def _notify_fronts(self) -> None:
        for notifier in [*self.due]:
            self.due.pop(notifier, None)
            notifier.notify()

    def _spin(self, seconds: float, running: Sized = (), news: Sized = ()) -> bool:
        """False if nothing came in that time, or it gave way to another thread."""
        awake, clock = self.awake, time.perf_counter
        before = now = clock()
        end = now + seconds
        while now < end and now - before < INTERRUPTED_SECONDS:
            for slot in [*awake]:
                if slot.words[CLIENT] in slot.awaited:
                    return True
            if news or running:
                return True
            relax()
            before, now = now, clock()
        return False

    def _spin_or_let_sleep(self, running: Sized, news: Sized) -> bool:
        """False if it gave way to another thread, and slots are still awake."""
        awake, end = self.awake, time.perf_counter() + SPIN_SECONDS
        if self._spin(SPIN_SECONDS, running, news):
            return True
        now = time.perf_counter()
        # Each slot that falls asleep costs a wake-up, so more of them are worth a longer wait.
        answers = [*awake.values()] or [0.0]
        idle_seconds = (now - max(answers)) / len(answers)
        expired = [slot for slot in [*awake] if idle_seconds > slot.idle_awake_seconds]
        for backoff in {slot.backoff for slot in expired}:
            backoff.failed()
        for slot in expired:
            slot.sleep()
        return now >= end or not awake
