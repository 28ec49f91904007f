"""Which client owns which prepared models and streams."""

import secrets
import threading
from typing import TypeVar

from nndriver.errors import DriverError, ErrorStatus, invalid

MAX_SESSIONS = 1024

_Owned = TypeVar("_Owned")


class Sessions:
    """Dropping the last reference frees a model, so runs that have begun always finish."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handles: dict[str, set[str]] = {}
        self._owned: dict[str, tuple[str, object]] = {}

    def open(self) -> str:
        with self._lock:
            if len(self._handles) >= MAX_SESSIONS:
                raise DriverError(
                    ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT,
                    f"the service already has {MAX_SESSIONS} clients",
                )
            session = secrets.token_hex(16)
            self._handles[session] = set()
            return session

    def close(self, session: str) -> None:
        with self._lock:
            owned = [self._owned.pop(handle) for handle in self._handles.pop(session)]
        del owned  # Outside the lock: freeing device memory can be slow.

    def check_open(self, session: str) -> None:
        if session not in self._handles:
            raise invalid("unknown session: it was never opened, or its OpenSession call has ended")

    def add(self, session: str, owned: object) -> str:
        with self._lock:
            self.check_open(session)
            handle = secrets.token_hex(16)
            self._handles[session].add(handle)
            self._owned[handle] = session, owned
            return handle

    def find(self, handle: str, kind: type[_Owned]) -> _Owned:
        owned = self._entry(handle)[1]
        if not isinstance(owned, kind):
            raise invalid("a model's handle and a stream's are mixed up")
        return owned

    def release(self, handle: str) -> None:
        with self._lock:
            session, _kept_until_unlocked = self._entry(handle)
            self._handles[session].remove(handle)
            del self._owned[handle]

    def _entry(self, handle: str) -> tuple[str, object]:
        try:
            return self._owned[handle]
        except KeyError:
            raise invalid(
                f"unknown handle {handle[:40]!r}: it was released, "
                "its session has ended, or the service has restarted"
            ) from None
