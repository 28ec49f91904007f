"""What all proxies of one service share: once it has gone they stay dead, as binders do."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from nndriver.errors import DriverError, ErrorStatus, require

_log = logging.getLogger(__name__)

_Remote = TypeVar("_Remote")


class Liveness:
    """Whether a service is still there, and who is to be told when it goes."""

    def __init__(self) -> None:
        self.is_alive = True
        self._lock = threading.Lock()
        self._recipients: list[Callable[[], None]] = []

    def check(self) -> None:
        if not self.is_alive:
            message = "the service has gone, or the device has been closed"
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message)

    def link(self, recipient: Callable[[], None]) -> None:
        with self._lock:
            self.check()
            self._recipients.append(recipient)

    def unlink(self, recipient: Callable[[], None]) -> None:
        with self._lock:
            require(recipient in self._recipients, "the recipient is not linked")
            self._recipients.remove(recipient)

    def end(self) -> None:
        with self._lock:
            self.is_alive, recipients = False, list(self._recipients)
        for recipient in recipients:
            try:
                recipient()
            except Exception:
                _log.exception("a death recipient failed")


class Proxy(Generic[_Remote]):
    def __init__(self, remote: _Remote, life: Liveness) -> None:
        self._target, self._life = remote, life

    @property
    def _remote(self) -> _Remote:
        """A successor at the same address would answer, but has none of what this names."""
        self._life.check()
        return self._target
