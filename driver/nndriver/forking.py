"""Puts objects right in a forked child, which has none of its parent's other threads."""

import os
import threading
import weakref
from typing import Any, Protocol


class Inheritable(Protocol):
    def after_fork(self) -> None:
        """Called in the child, before it runs anything else."""


_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_objects: weakref.WeakSet[Inheritable] = weakref.WeakSet()


def new_lock() -> threading.Lock:
    """A lock that is free in a child, even if another thread held it at the fork."""
    _locks.add(lock := threading.Lock())
    return lock


def notify_after_fork(target: Inheritable) -> None:
    _objects.add(target)


def _reset() -> None:
    for lock in _locks:
        lock._at_fork_reinit()
    for target in [*_objects]:
        target.after_fork()


os.register_at_fork(after_in_child=_reset)
