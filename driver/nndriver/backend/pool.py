"""A bounded pool of resources that a run needs to itself, such as an interpreter or a queue."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Generic, TypeVar

from nndriver.forking import notify_after_fork

_Resource = TypeVar("_Resource")
_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


class Slot(Generic[_Resource]):
    """Keeps a resource between runs. A run fills an empty slot, and empties one it has spoilt."""

    resource: _Resource | None = None


class Pool(Generic[_Resource]):
    """Slots are made on demand, so a model that one thread uses has only one."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._start_empty()
        notify_after_fork(self)

    def use(
        self, work: Callable[[Slot[_Resource], _Argument], _Result], argument: _Argument
    ) -> _Result:
        """Waits for a slot, and calls `work` with it.

        KeyboardInterrupt can land between any two bytecodes. So the permit is taken and recorded
        within one built-in call, and returned by an iterator that does so at most once.
        """
        permits, idle, line = self._permits, self._idle, self._next_in_line
        taken: list[None] = []
        returning = map(permits.put, taken)
        try:
            try:
                with line:
                    taken.extend(map(SimpleQueue.get, (permits,)))
                return _in_idle_slot(idle, work, argument)
            finally:
                next(returning, None)
        except BaseException:
            next(returning, None)
            with suppress(RuntimeError):  # This thread does not hold it, as is usual.
                line.release()
            raise

    def after_fork(self) -> None:
        """A child lacks the threads that held permits, and those that the resources run on."""
        # The resources are never freed, not even at exit: a destructor would wait for its threads.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._idle))
        self._start_empty()

    def _start_empty(self) -> None:
        self._idle: list[Slot[_Resource]] = []
        self._permits: SimpleQueue[None] = SimpleQueue()  # Several times quicker than a Semaphore.
        self._next_in_line = threading.RLock()
        """Or a thread that returns a permit would take it again before any waiter has woken."""
        for _ in range(self._limit):
            self._permits.put(None)


def _in_idle_slot(
    idle: list[Slot[_Resource]],
    work: Callable[[Slot[_Resource], _Argument], _Result],
    argument: _Argument,
) -> _Result:
    """An interrupt may lose the slot, which is then made again."""
    try:
        slot = idle.pop()
    except IndexError:
        slot = Slot()
    try:
        return work(slot, argument)
    finally:
        idle.append(slot)
