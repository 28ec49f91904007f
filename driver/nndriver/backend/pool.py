"""A bounded pool, for what one run in flight needs to itself."""

from queue import SimpleQueue
from typing import Generic, TypeVar

_Member = TypeVar("_Member")


class Pool(Generic[_Member]):
    """Members are made on demand, so a model that one thread uses has only one."""

    def __init__(self, limit: int) -> None:
        self._idle: list[_Member] = []
        self._permits: SimpleQueue[None] = SimpleQueue()  # Several times quicker than a Semaphore.
        for _ in range(limit):
            self._permits.put(None)

    def take(self) -> _Member | None:
        """Waits for a turn. None asks the caller to make a member. `give_back` must follow."""
        self._permits.get()
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def give_back(self, member: _Member | None) -> None:
        """None drops a member that can no longer be trusted."""
        if member is not None:
            self._idle.append(member)
        self._permits.put(None)
