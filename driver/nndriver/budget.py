"""Keeps count of the memory that this process has promised, by estimate and before it is taken."""

import gc
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from nndriver import limits
from nndriver.errors import ErrorStatus, OverLimit

OBJECT_BYTES = 1024
"""What Python takes for one operand, operation or node."""

_COLLECTION_SECONDS = 1.0


class Account:
    """The charges of one prepared model. What does not fit beside those never will."""

    def __init__(self, size: int = 0) -> None:
        self.size = size


class _Current(threading.local):
    account: Account | None = None


_current = _Current()
find_client: Callable[[], Hashable] = lambda: None  # noqa: E731
"""For whom this thread works. The runtime, which knows, replaces it."""


def current_account() -> Account | None:
    return _current.account


@contextmanager
def charging(account: Account | None) -> Iterator[None]:
    """Charges that are made inside belong to the account."""
    outer, _current.account = _current.account, account
    try:
        yield
    finally:
        _current.account = outer


class _Books:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.total = 0
        self.by_client: Counter[Hashable] = Counter()
        self.returns: deque[tuple[int, Hashable, Account]] = deque()
        """They wait here, since the collector may free a charge while the lock is held."""
        self.next_collection = 0.0

    def settle(self) -> None:
        while self.returns:
            size, client, account = self.returns.popleft()
            self.enter(-size, client, account)

    def enter(self, size: int, client: Hashable, account: Account) -> None:
        self.total += size
        account.size += size
        self.by_client[client] += size
        if not self.by_client[client]:
            del self.by_client[client]

    def room(self, client: Hashable) -> int:
        self.settle()
        return min(limits.active.memory_bytes - self.total, _share(client) - self.by_client[client])


_books = _Books()


def bytes_in_use() -> int:
    with _books.lock:
        _books.settle()
        return _books.total


def _share(client: Hashable) -> int:
    percent = 100 if client is None else min(limits.active.client_memory_percent, 100)
    return limits.active.memory_bytes * percent // 100


def check_room(size: int, subject: str) -> None:
    """For memory that is given back at once."""
    Charge(size, subject).release()


class Charge:
    """Bytes that count until it is freed, or until its `with` block ends."""

    size = 0

    def __init__(self, size: int = 0, subject: str = "", client: Hashable = None) -> None:
        self._client = find_client() if client is None else client
        self._account = _current.account or Account()
        self._returns, self._resizing = _books.returns, threading.Lock()
        self.add(size, subject)

    def add(self, size: int, subject: str) -> None:
        """A negative size gives bytes back."""
        if not size or self._try_adding(size):
            return
        # A model that failed may linger in a cycle with its exception.
        if self._fits_alone(size) and time.monotonic() >= _books.next_collection:
            gc.collect()
            _books.next_collection = time.monotonic() + _COLLECTION_SECONDS
            if self._try_adding(size):
                return
        raise self.refusal(size, subject)

    def resize(self, size: int, subject: str) -> None:
        with self._resizing:
            self.add(size - self.size, subject)

    def room(self) -> int:
        """The most that could be added now."""
        with _books.lock:
            return _books.room(self._client)

    def refusal(self, size: int, subject: str) -> OverLimit:
        active, is_transient = limits.active, self._fits_alone(size)
        limit = f"memory_bytes={active.memory_bytes}"
        if self._client is not None:
            limit += f", with client_memory_percent={active.client_memory_percent}"
        if is_transient:
            return OverLimit(
                ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT,
                f"{subject}: about {size} bytes, and {max(self.room(), 0)} are left "
                f"under the limit {limit}",
            )
        return OverLimit(
            ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
            f"{subject}: about {self._account.size + size} bytes in all is over the limit {limit}",
        )

    def tie_to(self, owner: object) -> None:
        """For one that cannot hold it, such as an array."""
        weakref.finalize(owner, self.release).atexit = False

    def release(self) -> None:
        size, self.size = self.size, 0
        if size:
            self._returns.append((size, self._client, self._account))

    __del__ = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not give the same bytes back."""
        return Charge, ()

    def _try_adding(self, size: int) -> bool:
        with _books.lock:
            if size > max(_books.room(self._client), 0):
                return False
            _books.enter(size, self._client, self._account)
            self.size += size
            return True

    def _fits_alone(self, size: int) -> bool:
        return self._account.size + size <= _share(self._client)
