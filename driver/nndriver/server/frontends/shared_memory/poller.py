"""Lets the engine's workers fetch requests straight from the slots that are in steady use.

A client that has just been answered often asks again within microseconds. Waking a thread for that
would take longer than a small model runs.
"""

import threading
import time
from collections.abc import Sized

from nndriver.engine.request import Request
from nndriver.server.frontends.shared_memory.slot import Awake
from nndriver.transport.slot import CLIENT, INTERRUPTED_SECONDS, SPIN_SECONDS, relax

BUSY_AWAKE_SECONDS = 0.005
"""How long a slot is polled after its answer, while the device has other work."""
_BUSY_POLL_SECONDS = 50e-6


class SlotPoller:
    """The scheduler's `RequestSource`."""

    def __init__(self) -> None:
        self.awake: Awake = {}
        self._waiter = threading.Lock()

    def poll(self) -> list[Request]:
        requests = []
        for slot in [*self.awake]:
            if request := slot.poll():
                slot.backoff.succeeded()
                requests.append(request)
        return requests

    def wait(self, running: Sized, news: Sized) -> bool:
        if not self.awake or not self._waiter.acquire(False):
            return False
        try:
            if running:  # A spin would take the GIL from the runs at each of their steps.
                time.sleep(_BUSY_POLL_SECONDS)
                self.put_idle_to_sleep()
                return True
            return self._spin(running, news)
        finally:
            self._waiter.release()

    def pause(self) -> None:
        for slot in [*self.awake]:
            slot.sleep()

    def put_idle_to_sleep(self) -> None:
        oldest = time.perf_counter() - BUSY_AWAKE_SECONDS
        for slot, answered in [*self.awake.items()]:
            if answered < oldest:
                slot.sleep()

    def _spin(self, running: Sized, news: Sized) -> bool:
        awake, clock = self.awake, time.perf_counter
        before = now = clock()
        end = now + SPIN_SECONDS
        while now < end and now - before < INTERRUPTED_SECONDS:
            for slot in [*awake]:
                if slot.end.words[CLIENT] in slot.awaited:
                    return True
            if news or running:
                return True
            relax()
            before, now = now, clock()
        for slot in [*awake]:
            slot.backoff.failed()
            slot.sleep()
        return True
