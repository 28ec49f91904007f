"""A client's channel and session, and the handles that it holds in them."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import grpc

from nndriver.errors import DriverError, ErrorStatus
from nndriver.service import wire
from nndriver.service.address import Address
from nndriver.service.cleanup import deferrer
from nndriver.service.sharing import Sharing
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverStub

_OPTIONS = [
    *wire.MESSAGE_OPTIONS,
    # gRPC's defaults wait from one second to two minutes between attempts.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
]
_RELEASE_SECONDS = 10
_CALL_ERRORS = (grpc.RpcError, grpc.FutureCancelledError, ValueError)
_STATUSES = {code: status for status, code in reversed(wire.GRPC_CODES.items())}


class Connection:
    """A channel and its session, shared by a device and the models prepared on it."""

    def __init__(self, address: Address, timeout: float | None, shared_memory: bool) -> None:
        self._shared_memory = shared_memory
        self.address = address
        self.closed = False
        self.defer = deferrer()
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_local))]
        self._channel = grpc.insecure_channel(str(address), options)
        self.stub = DriverStub(self._channel)
        self._session_lock = threading.Lock()
        self._session: tuple[Sharing, Any] | None = None
        self._releases: set[object] = set()
        try:
            with self.calling():
                request = pb.GetCapabilitiesRequest()
                self.stub.GetCapabilities(request, timeout=timeout, wait_for_ready=True)
        except DriverError as error:
            self.close()
            if error.status is not ErrorStatus.MISSED_DEADLINE_TRANSIENT:
                raise
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE,
                f"no service answered at {address} within {timeout:g} s; "
                f"start one with: nndriver serve --listen {address}",
            ) from None

    def session(self) -> str:
        return self.sharing().session

    def sharing(self) -> Sharing:
        return self._open_session()[0]

    def link_to_death(self, callback: Callable[[], None]) -> None:
        connection = weakref.ref(self)

        def notify(_: object) -> None:
            if (alive := connection()) and not alive.closed:
                threading.Thread(None, callback, "nndriver-death", daemon=True).start()

        self._open_session()[1].add_done_callback(notify)

    def lost(self, details: str) -> DriverError:
        message = f"the call to {self.address} failed: {details}"
        return DriverError(
            ErrorStatus.DEVICE_UNAVAILABLE, "the device has been closed" if self.closed else message
        )

    def _open_session(self) -> tuple[Sharing, Any]:
        """Opened anew once it has ended, so that a device outlives a restart of the service."""
        with self._session_lock:
            if self._session is None or self._session[1].done():
                call = self.stub.OpenSession(pb.OpenSessionRequest())
                opened = next(call, None)
                if opened is None:
                    raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the service is stopping")
                path = (
                    self.address.local_socket(opened.local_socket) if self._shared_memory else None
                )
                release = partial(_release_if_alive, weakref.ref(self))
                self._session = Sharing(opened.session, path, release), call
            return self._session

    def release_soon(self, handle: str) -> None:
        """Never waits or fails: it runs in the garbage collector, and a lost model is freed."""
        self.defer(partial(self._start_release, handle))

    def _start_release(self, handle: str) -> None:
        with suppress(ValueError):  # The channel is closed.
            request = pb.ReleaseRequest(handle=handle)
            call = self.stub.Release.future(request, timeout=_RELEASE_SECONDS)
            self._releases.add(call)  # gRPC cancels a call that nothing refers to.
            call.add_done_callback(self._releases.discard)

    def close(self) -> None:
        self.closed = True
        self._channel.close()
        if self._session:
            self._session[0].close()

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

    def _explain(self, error: Exception) -> Exception:
        if self.closed or isinstance(error, grpc.FutureCancelledError):
            return self.lost("it was cancelled")
        return error if isinstance(error, ValueError) else self._translate(cast(grpc.Call, error))

    def _translate(self, call: grpc.Call) -> DriverError:
        for key, value in cast(Sequence[tuple[str, str]], call.trailing_metadata() or ()):
            if key == wire.STATUS_KEY:
                return DriverError(ErrorStatus[value], call.details())
        status = _STATUSES.get(call.code(), ErrorStatus.GENERAL_FAILURE)
        if call.code() is grpc.StatusCode.CANCELLED:
            status = ErrorStatus.DEVICE_UNAVAILABLE
        return DriverError(status, f"the call to {self.address} failed: {call.details()}")


def _release_if_alive(connection: weakref.ref[Connection], handle: str) -> None:
    """Memory does not keep a connection, whose end frees it all anyway."""
    if alive := connection():
        alive.release_soon(handle)


class Handle:
    """Something that the service keeps until this is released or dropped."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.name = name
        self._finalizer = weakref.finalize(self, connection.release_soon, name)
        self._finalizer.atexit = False

    @property
    def is_held(self) -> bool:
        return self._finalizer.alive

    def release(self) -> None:
        if self._finalizer.detach():
            # Whatever went wrong, it is gone with its session.
            with suppress(DriverError), self.connection.calling():
                request = pb.ReleaseRequest(handle=self.name)
                self.connection.stub.Release(request, timeout=_RELEASE_SECONDS)
