"""Makes Python's cyclic collector run less often while models and modules are loaded.

That makes many objects that stay alive. At its usual pace the collector walks them again and again,
and with them all else in the process.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nndriver.forking import new_lock

_OBJECTS_PER_COLLECTION = 200_000
"""The collector stays on, so that a service which is always compiling still frees its garbage."""

_lock = new_lock()
_threads: set[int] = set()
_usual_threshold = 0


@contextmanager
def rare_collections() -> Iterator[None]:
    """The program's own threshold is back once no thread is inside."""
    if (thread := threading.get_ident()) in _threads:
        yield
        return
    try:
        _enter(thread)
        yield
    finally:
        with _lock:
            _threads.discard(thread)
            _restore_if_idle()


def _enter(thread: int) -> None:
    global _usual_threshold
    with _lock:
        _threads.add(thread)
        if 0 < (threshold := gc.get_threshold()[0]) < _OBJECTS_PER_COLLECTION:  # 0 is never.
            _usual_threshold = threshold
            gc.set_threshold(_OBJECTS_PER_COLLECTION)


def _restore_if_idle() -> None:
    global _usual_threshold
    if _usual_threshold and not _threads:
        if gc.get_threshold()[0] == _OBJECTS_PER_COLLECTION:  # The program may have set another.
            gc.set_threshold(_usual_threshold)
        _usual_threshold = 0


def _after_fork() -> None:
    _threads.intersection_update([threading.get_ident()])
    _restore_if_idle()


os.register_at_fork(after_in_child=_after_fork)
