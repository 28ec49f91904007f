"""Does for finalizers what they may not: the collector can run one inside gRPC's own locks."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue

Defer = Callable[[Callable[[], object]], None]
"""Safe in a finalizer. The work is done soon, on another thread."""


def deferrer() -> Defer:
    return _of_process(os.getpid())


@cache
def _of_process(pid: int) -> Defer:
    chores: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def work() -> None:
        while True:
            with suppress(Exception):  # What is not freed now goes with its session.
                chores.get()()

    threading.Thread(None, work, "nndriver-cleanup", daemon=True).start()
    return chores.put
