"""The memory that a client shares with the service."""

import weakref
from collections.abc import Callable

from nndriver.forking import new_lock
from nndriver.transport.local_socket import ask
from nndriver.transport.memory import Mapping
from nndriver.v1.local_pb2 import ShareRequest


class SharedPools:
    """The memory that one session has shared. The service keeps each for as long as we do."""

    def __init__(self, path: str, session: str, release: Callable[[str], None]) -> None:
        self.path, self.session, self._release = path, session, release
        self._lock = new_lock()
        self._handles: weakref.WeakKeyDictionary[Mapping, str] = weakref.WeakKeyDictionary()

    def handle_of(self, mapping: Mapping) -> str | None:
        """It shares the memory on first use. None if the service will not take it."""
        with self._lock:
            if mapping not in self._handles:
                granted = ask(self.path, ShareRequest(session=self.session), mapping.descriptor)
                if granted is None:
                    return None
                granted.link.close()
                handle = self._handles[mapping] = granted.response.handle
                weakref.finalize(mapping, self._release, handle).atexit = False
            return self._handles[mapping]
