"""Work that a client does on other threads than its caller's."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from nndriver.errors import detached

_Result = TypeVar("_Result")

_chores: dict[int, SimpleQueue[Callable[[], object]]] = {}
"""By process, since a forked child has none of its parent's threads."""


def start_cleanup_thread() -> None:
    """Ahead of time, since a finalizer may run where starting a thread would deadlock."""

    def work() -> None:
        while True:
            with suppress(Exception):  # What is not freed now goes with its session.
                chores.get()()

    chores: SimpleQueue[Callable[[], object]] = SimpleQueue()
    if _chores.setdefault(os.getpid(), chores) is chores:
        in_thread("nndriver-cleanup", work)


def defer(chore: Callable[[], object]) -> None:
    """Safe in a finalizer, which the collector can run inside any lock, gRPC's too."""
    if chores := _chores.get(os.getpid()):
        chores.put(chore)


def in_thread(name: str, work: Callable[[], object]) -> None:
    threading.Thread(None, work, name, daemon=True).start()


def settle(future: Future[_Result], work: Callable[[], _Result]) -> None:
    """Gives the future the work's result. It stays pending until then, so it can be cancelled."""
    try:
        result = work()
    except Exception as cause:
        if future.running() or future.set_running_or_notify_cancel():
            future.set_exception(detached(cause))
    else:
        if future.running() or future.set_running_or_notify_cancel():
            future.set_result(result)
