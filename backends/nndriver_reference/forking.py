"""Makes `os.fork` wait until no other thread is computing a node.

NumPy's OpenBLAS stops its threads before a fork, which deadlocks if a product is under way.
"""

from __future__ import annotations

import os
import threading
from weakref import WeakSet

_gate = threading.RLock()
"""Held from before a fork until after it, so that no new node starts."""
_locks: WeakSet[threading.RLock] = WeakSet()
_held: list[threading.RLock] = []
_this_thread = threading.local()


def delaying_forks() -> threading.RLock:
    """A lock of this thread's own, to hold while it computes."""
    with _gate:
        if not hasattr(_this_thread, "lock"):
            _locks.add(lock := threading.RLock())
            _this_thread.lock = lock
    own: threading.RLock = _this_thread.lock
    return own


def _before_fork() -> None:
    _gate.acquire()
    _held.append(_gate)
    for lock in _locks:
        lock.acquire()
        _held.append(lock)


def _after_fork() -> None:
    held = _held[::-1]
    _held.clear()  # Before the gate opens for another thread's fork.
    for lock in held:
        lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
