"""Which client owns which prepared model."""

import secrets
import threading

from nndriver.errors import DriverError, ErrorStatus, invalid
from nndriver.runtime.local import LocalPreparedModel

MAX_SESSIONS = 1024


class Sessions:
    """Dropping the last reference frees a model, so runs that have begun always finish."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handles: dict[str, set[str]] = {}
        self._models: dict[str, tuple[str, LocalPreparedModel]] = {}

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
            models = [self._models.pop(handle) for handle in self._handles.pop(session)]
        del models  # Outside the lock: freeing device memory can be slow.

    def check_open(self, session: str) -> None:
        if session not in self._handles:
            raise invalid("unknown session: it was never opened, or its OpenSession call has ended")

    def add(self, session: str, prepared: LocalPreparedModel) -> str:
        with self._lock:
            self.check_open(session)
            handle = secrets.token_hex(16)
            self._handles[session].add(handle)
            self._models[handle] = session, prepared
            return handle

    def find(self, handle: str) -> LocalPreparedModel:
        return self._entry(handle)[1]

    def release(self, handle: str) -> None:
        with self._lock:
            session, _kept_until_unlocked = self._entry(handle)
            self._handles[session].remove(handle)
            del self._models[handle]

    def _entry(self, handle: str) -> tuple[str, LocalPreparedModel]:
        try:
            return self._models[handle]
        except KeyError:
            raise invalid(
                f"unknown handle {handle[:40]!r}: the model was released, "
                "its session has ended, or the service has restarted"
            ) from None
