"""What a device and its models share: the way to the service, and the latest session."""

import math
import time
import weakref
from collections.abc import Callable
from numbers import Real
from typing import TypeVar

from nndriver.client.background import start_cleanup_thread
from nndriver.client.credentials import Credentials
from nndriver.client.recovery import repeat_after, retrying_until
from nndriver.client.session import Session
from nndriver.client.transports.base import CutOff, Lost
from nndriver.client.transports.rpc import GrpcTransport
from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.forking import new_lock, notify_after_fork
from nndriver.transport.address import Address
from nndriver.v1 import driver_pb2 as pb

RECONNECT_SECONDS = 10
_LONGEST_SECONDS = 2**31

_Result = TypeVar("_Result")

_inherited: list[object] = []
"""A parent's gRPC objects, in a forked child. Freeing them could disturb the parent's calls."""


class Connection:
    def __init__(
        self,
        address: Address,
        credentials: Credentials,
        timeout: float | None,
        shared_memory: bool,
        reconnect: float,
    ) -> None:
        require(
            isinstance(reconnect, Real) and float(reconnect) >= 0,
            f"reconnect must be 0 or more seconds, not {reconnect!r}",
        )
        self.address, self._credentials = address, credentials
        self._shared_memory, self._reconnect = shared_memory, reconnect
        self.is_closed = False
        self.grpc = GrpcTransport(address, credentials)
        self._local: tuple[str | None, str] = None, ""
        """The service's local socket if this client may use it, and the secret for it."""
        self._lock = new_lock()
        self._session: Session | None = None
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        start_cleanup_thread()
        notify_after_fork(self)
        try:
            self._wait_for_service(math.inf if timeout is None else timeout)
        except BaseException:
            self.close()
            raise

    def session(self) -> Session:
        """Opened anew once it has ended, so that a device outlives a restart of the service."""
        with self._lock:
            self.check_open()
            session = self._session
            if session is None or not session.is_open or session.is_out_of_reach:
                start_cleanup_thread()
                try:
                    if session and not session.is_inherited:  # A new worker has a new secret.
                        self._probe(time.monotonic() + (self._reconnect or math.inf), "no answer")
                    session = self._session = Session(self.grpc, *self._local)
                except CutOff as error:  # What needed the session has not begun.
                    raise Lost(error.status, error.message) from None
                self._sessions.add(session)
            return session

    def persist(self, attempt: Callable[[bool], _Result]) -> _Result:
        """For a call that can be repeated. `attempt` is told whether an earlier one was cut off."""
        try:
            return attempt(False)
        except Lost as loss:
            return self.recover(loss, attempt, self.check_open)

    def recover(
        self,
        loss: Lost,
        attempt: Callable[[bool], _Result],
        check: Callable[[], object],
        deadline: float = math.inf,
    ) -> _Result:
        return repeat_after(loss, attempt, self._reconnect, self._probe, check, deadline)

    def once(self, call: Callable[[], _Result]) -> _Result:
        """For a call that cannot be repeated."""
        try:
            return call()
        except Lost as loss:
            self.check_open()
            raise DriverError(loss.status, loss.message) from None

    def check_open(self) -> None:
        if self.is_closed:
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE, "the device has been closed"
            ) from None

    def close(self) -> None:
        self.is_closed = True
        self.grpc.close()
        for session in [*self._sessions]:
            session.close()

    def after_fork(self) -> None:
        """The child gets a channel and a session of its own, when it first needs them."""
        _inherited.extend((self.grpc, *self._sessions))
        self.grpc = GrpcTransport(self.address, self._credentials)
        for session in self._sessions:
            session.is_inherited = True
            session.close()

    def _wait_for_service(self, timeout: float) -> None:
        end = time.monotonic() + timeout

        def attempt() -> None:
            try:
                self._probe(end, "")
            except Lost:
                self._credentials.check_handshake()
                raise

        try:
            retrying_until(end)(attempt)
        except Lost:
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE,
                f"no service answered at {self.address} within {timeout:g} s; "
                f"start one with: nndriver serve --listen {self.address}",
            ) from None

    def _probe(self, end: float, silence: str) -> None:
        """Other calls have no timeout, and would wait on a host that never answers."""
        timeout = min(end - time.monotonic(), _LONGEST_SECONDS)
        try:
            found = self.grpc.call("GetCapabilities", pb.GetCapabilitiesRequest(), None, timeout)
        except Lost:
            self._credentials.check_permission()
            raise
        except DriverError as error:
            if error.status is not ErrorStatus.MISSED_DEADLINE_TRANSIENT:
                raise
            raise Lost(ErrorStatus.DEVICE_UNAVAILABLE, silence) from None
        if self._shared_memory:
            self._local = self.address.local_socket(found.local_socket), found.local_secret
