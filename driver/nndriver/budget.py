"""Keeps count of the memory that this process has promised, by estimate and before it is taken."""

import gc
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from nndriver import limits
from nndriver.errors import ErrorStatus, OverMemoryLimit
from nndriver.forking import new_lock

OBJECT_BYTES = 1024
"""What Python takes for one operand, operation or node."""

_COLLECTION_SECONDS = 1.0


class Account:
    """The charges of one model, buffer or stream. What does not fit beside those never will."""

    def __init__(self, size: int = 0, client: Hashable = None) -> None:
        self.size = size
        self.client = client
        """Towards whose share of the memory they count. None has it all."""


_account: ContextVar[Account | None] = ContextVar("account", default=None)
current_account = _account.get
"""That of the model which is being read or compiled."""


@contextmanager
def charging(account: Account | None) -> Iterator[None]:
    """Charges that are made inside belong to the account."""
    token = _account.set(account)
    try:
        yield
    finally:
        _account.reset(token)


class _Totals:
    def __init__(self) -> None:
        self.lock = new_lock()
        self.total = self.freed = 0
        self.by_client: Counter[Hashable] = Counter()
        self.returns: deque[tuple[int, Hashable, Account]] = deque()
        """They wait here, since the collector may free a charge while the lock is held."""
        self.next_collection = 0.0

    def settle(self) -> None:
        while self.returns:
            size, client, account = self.returns.popleft()
            self.enter(-size, client, account)
            self.freed += size

    def enter(self, size: int, client: Hashable, account: Account) -> None:
        self.total += size
        account.size += size
        self.by_client[client] += size
        if not self.by_client[client]:
            del self.by_client[client]

    def room(self, client: Hashable) -> int:
        self.settle()
        return min(limits.active.memory_bytes - self.total, _share(client) - self.by_client[client])


_totals = _Totals()


def bytes_in_use() -> int:
    with _totals.lock:
        _totals.settle()
        return _totals.total


def bytes_freed() -> int:
    """Since the process began."""
    with _totals.lock:
        _totals.settle()
        return _totals.freed


def _share(client: Hashable) -> int:
    percent = 100 if client is None else min(limits.active.client_memory_percent, 100)
    return limits.active.memory_bytes * percent // 100


def check_room(size: int, subject: str) -> None:
    """For memory that is given back at once."""
    Charge(size, subject).release()


class Charge:
    """Bytes that count until it is freed, or until its `with` block ends."""

    size = 0

    def __init__(self, size: int = 0, subject: str = "", account: Account | None = None) -> None:
        self._account = account or current_account() or Account()
        self._client = self._account.client
        self._returns, self._resizing = _totals.returns, threading.Lock()
        self.add(size, subject)

    def add(self, size: int, subject: str) -> None:
        """A negative size gives bytes back."""
        if not size or self._try_adding(size):
            return
        # A model that failed may linger in a cycle with its exception.
        if self._fits_alone(size) and time.monotonic() >= _totals.next_collection:
            gc.collect()
            _totals.next_collection = time.monotonic() + _COLLECTION_SECONDS
            if self._try_adding(size):
                return
        raise self.refusal(size, subject)

    def resize(self, size: int, subject: str) -> None:
        with self._resizing:
            self.add(size - self.size, subject)

    def room(self) -> int:
        """The most that could be added now."""
        with _totals.lock:
            return _totals.room(self._client)

    def refusal(self, size: int, subject: str) -> OverMemoryLimit:
        active, is_transient = limits.active, self._fits_alone(size)
        limit = f"memory_bytes={active.memory_bytes}"
        if self._client is not None:
            limit += f", with client_memory_percent={active.client_memory_percent}"
        if is_transient:
            return OverMemoryLimit(
                ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT,
                f"{subject}: about {size} bytes, and {max(self.room(), 0)} are left "
                f"under the limit {limit}",
            )
        return OverMemoryLimit(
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
        with _totals.lock:
            if size > max(_totals.room(self._client), 0):
                return False
            _totals.enter(size, self._client, self._account)
            self.size += size
            return True

    def _fits_alone(self, size: int) -> bool:
        return self._account.size + size <= _share(self._client)
