"""A client's channel, and how it waits for a service that has gone."""

import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, TypeVar, cast

import grpc
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random_exponential

from nndriver.backend.context import missed_deadline
from nndriver.client.cleanup import deferrer
from nndriver.client.credentials import Credentials
from nndriver.client.losses import CutOff, Lost, error_of
from nndriver.client.session import Session
from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.transport import wire
from nndriver.transport.address import Address
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverStub

RECONNECT_SECONDS = 10

_OPTIONS = [
    *wire.MESSAGE_OPTIONS,
    *wire.PING_OPTIONS,
    # gRPC's defaults wait from one second to two minutes between attempts.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # A successor may have another address.
    ("grpc.use_local_subchannel_pool", 1),
]
_PAUSES = wait_random_exponential(multiplier=0.01, max=0.2)
_LONGEST_SECONDS = 2**31
_CALL_ERRORS = (grpc.RpcError, grpc.FutureCancelledError, ValueError)

_Result = TypeVar("_Result")

Attempt = Callable[[bool], _Result]
"""It is told whether an earlier one was cut off."""


class _Method:
    """One that always sends its metadata. An interceptor would cost far more."""

    def __init__(self, method: Any, metadata: tuple[tuple[str, str], ...]) -> None:
        self._call = partial(method, metadata=metadata)
        if hasattr(method, "future"):
            self.future = partial(method.future, metadata=metadata)

    def __call__(self, request: object, **options: object) -> Any:
        return self._call(request, **options)


class Connection:
    """A channel and its latest session, shared by a device and the models prepared on it."""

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
        self._shared_memory, self._reconnect = shared_memory, reconnect
        self.address = address
        self.closed = False
        self.defer = deferrer()
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_local))]
        self._channel = credentials.channel(options)
        self.stub = DriverStub(self._channel)
        metadata = ((wire.CLIENT_KEY, secrets.token_hex(8)), *credentials.metadata)
        for name, method in vars(self.stub).items():
            setattr(self.stub, name, _Method(method, metadata))
        self._session_lock = threading.Lock()
        self._session: Session | None = None
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        try:
            self._wait_for_service(credentials, math.inf if timeout is None else timeout)
        except BaseException:
            self.close()
            raise

    def session(self) -> Session:
        """Opened anew once it has ended, so that a device outlives a restart of the service."""
        with self._session_lock:
            session = self._session
            if session is None or not session.is_open or session.is_out_of_reach:
                try:
                    with self.calling():
                        session = Session(self.stub, self.address, self._shared_memory)
                except CutOff as error:  # What needed the session has not begun.
                    raise Lost(error.status, error.message) from None
                self._session = session
                self._sessions.add(session)
            return session

    def link_to_death(self, callback: Callable[[], None]) -> None:
        connection = weakref.ref(self)

        def notify(_: object) -> None:
            if (alive := connection()) and not alive.closed:
                threading.Thread(None, callback, "nndriver-death", daemon=True).start()

        self.session().call.add_done_callback(notify)

    def persist(self, attempt: Attempt[_Result]) -> _Result:
        """For a call that can be repeated."""
        try:
            return attempt(False)
        except Lost as loss:
            return self.recover(loss, attempt)

    def recover(
        self,
        loss: Lost,
        attempt: Attempt[_Result],
        check: Callable[[], object] = lambda: None,
        deadline: float = math.inf,
    ) -> _Result:
        """Repeats a call until the service answers it. `check` raises once it is not wanted."""
        check()
        if not self._reconnect:
            raise DriverError(loss.status, loss.message) from None
        interrupted, has_answered = isinstance(loss, CutOff), False
        end = min(time.monotonic() + self._reconnect, deadline)

        def repeat() -> _Result:
            nonlocal interrupted, has_answered
            check()
            if not has_answered:  # Only once, or a round robin might give probes every good turn.
                self._probe(end, loss.message)
                has_answered = True
            try:
                return attempt(interrupted)
            except CutOff:
                interrupted = True
                raise

        try:
            return _until(end)(repeat)
        except Lost as last:
            if time.monotonic() >= deadline:
                raise missed_deadline() from None
            raise DriverError(
                last.status, f"{last.message}; it was not back within {self._reconnect:g} s"
            ) from None

    def check_open(self) -> None:
        if self.closed:
            raise self.lost("")

    def lost(self, details: str, kind: type[Lost] = CutOff) -> DriverError:
        if self.closed:
            return DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the device has been closed")
        return kind(ErrorStatus.DEVICE_UNAVAILABLE, f"the call to {self.address} failed: {details}")

    def close(self) -> None:
        self.closed = True
        self._channel.close()
        with self._session_lock:
            sessions = [*self._sessions]
        for session in sessions:
            session.close()

    @contextmanager
    def calling(self) -> Iterator[None]:
        try:
            yield
        except _CALL_ERRORS as error:
            raise self._explain(error) from None

    def execute(self, request: pb.ExecuteRequest) -> pb.ExecuteResponse:
        """Without the cost of `calling`."""
        try:
            response: pb.ExecuteResponse = self.stub.Execute(request)
        except _CALL_ERRORS as error:
            raise self._explain(error) from None
        return response

    def _wait_for_service(self, credentials: Credentials, timeout: float) -> None:
        end = time.monotonic() + timeout

        def attempt() -> None:
            try:
                self._probe(end, "")
            except Lost as loss:
                credentials.check_handshake(loss.message)
                raise

        try:
            _until(end)(attempt)
        except Lost:
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE,
                f"no service answered at {self.address} within {timeout:g} s; "
                f"start one with: nndriver serve --listen {self.address}",
            ) from None

    def _probe(self, end: float, silence: str) -> None:
        """Other calls have no timeout, and would wait on a host that never answers."""
        try:
            with self.calling():
                timeout = min(end - time.monotonic(), _LONGEST_SECONDS)
                self.stub.GetCapabilities(pb.GetCapabilitiesRequest(), timeout=timeout)
        except DriverError as error:
            if error.status is not ErrorStatus.MISSED_DEADLINE_TRANSIENT:
                raise
            raise Lost(ErrorStatus.DEVICE_UNAVAILABLE, silence) from None

    def _explain(self, error: Exception) -> Exception:
        # gRPC keeps it in a cycle, and it would keep the caller's model.
        error.__traceback__ = None
        if self.closed or isinstance(error, grpc.FutureCancelledError):
            return self.lost("it was cancelled")
        if isinstance(error, ValueError):
            return error
        return error_of(cast(grpc.Call, error), self.address)


def _until(end: float) -> Retrying:
    return Retrying(
        retry=retry_if_exception_type(Lost),
        stop=stop_after_delay(end - time.monotonic()),
        wait=_PAUSES,
        reraise=True,
    )
