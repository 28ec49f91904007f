"""The driver behind a socket, with the interface that it has in process."""

import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import grpc

from nndriver.errors import DriverError, ErrorStatus, invalid
from nndriver.model.model import Model
from nndriver.model.types import Array
from nndriver.runtime.inputs import as_array, at_input, check_count
from nndriver.runtime.interface import (
    Capabilities,
    Device,
    FallbackWarning,
    Inputs,
    OperationSupport,
    PreparedModel,
    Timing,
)
from nndriver.service import wire
from nndriver.service.address import DEFAULT_ADDRESS, Address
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
_STATUSES = {code: status for status, code in reversed(wire.GRPC_CODES.items())}


class _Connection:
    """A channel and its session, shared by a device and the models prepared on it."""

    def __init__(self, address: Address, timeout: float | None) -> None:
        self.address = address
        self.closed = False
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_local))]
        self._channel = grpc.insecure_channel(str(address), options)
        self.stub = DriverStub(self._channel)
        self._session_lock = threading.Lock()
        self._session: tuple[str, Any] | None = None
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
        """Opened anew once it has ended, so that a device outlives a restart of the service."""
        with self._session_lock:
            if self._session is None or self._session[1].done():
                call = self.stub.OpenSession(pb.OpenSessionRequest())
                opened = next(call, None)
                if opened is None:
                    raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the service is stopping")
                self._session = opened.session, call
            return self._session[0]

    def release_soon(self, handle: str) -> None:
        """Never waits or fails: it runs in the garbage collector, and a lost model is freed."""
        with suppress(ValueError):  # The channel is closed.
            request = pb.ReleaseRequest(handle=handle)
            call = self.stub.Release.future(request, timeout=_RELEASE_SECONDS)
            self._releases.add(call)  # gRPC cancels a call that nothing refers to.
            call.add_done_callback(self._releases.discard)

    def close(self) -> None:
        self.closed = True
        self._channel.close()

    @contextmanager
    def calling(self) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, ValueError) as error:
            if self.closed:
                raise DriverError(
                    ErrorStatus.DEVICE_UNAVAILABLE, "the device has been closed"
                ) from None
            if isinstance(error, ValueError):
                raise
            raise self._translate(cast(grpc.Call, error)) from None

    def _translate(self, call: grpc.Call) -> DriverError:
        for key, value in cast(Sequence[tuple[str, str]], call.trailing_metadata() or ()):
            if key == wire.STATUS_KEY:
                return DriverError(ErrorStatus[value], call.details())
        status = _STATUSES.get(call.code(), ErrorStatus.GENERAL_FAILURE)
        if call.code() is grpc.StatusCode.CANCELLED:
            status = ErrorStatus.DEVICE_UNAVAILABLE
        return DriverError(status, f"the call to {self.address} failed: {call.details()}")


class RemotePreparedModel(PreparedModel):
    def __init__(self, connection: _Connection, response: pb.PrepareResponse) -> None:
        self._connection = connection
        self._handle = response.handle
        self._warnings_shown = 0
        self.inputs = [wire.decode_tensor_info(each) for each in response.inputs]
        self.outputs = [wire.decode_tensor_info(each) for each in response.outputs]
        self._release = weakref.finalize(self, connection.release_soon, response.handle)
        self._release.atexit = False
        self._note_placement(response)

    def execute(self, inputs: Inputs) -> list[Array]:
        return self._execute(inputs, pb.ExecuteRequest())[0]

    def execute_timed(self, inputs: Inputs, *, kernels: bool = False) -> tuple[list[Array], Timing]:
        request = pb.ExecuteRequest(measure_timing=True, measure_kernels=kernels)
        outputs, timing = self._execute(inputs, request)
        return outputs, wire.decode_timing(timing)

    def release(self) -> None:
        if self._release.detach():
            # Whatever went wrong, the model is gone with its session.
            with suppress(DriverError), self._connection.calling():
                request = pb.ReleaseRequest(handle=self._handle)
                self._connection.stub.Release(request, timeout=_RELEASE_SECONDS)

    def _execute(self, inputs: Inputs, request: pb.ExecuteRequest) -> tuple[list[Array], pb.Timing]:
        if not self._release.alive:
            raise invalid("the prepared model has been released")
        check_count(inputs, len(self.inputs))
        arrays = []
        for position, (value, info) in enumerate(zip(inputs, self.inputs, strict=True)):
            try:
                arrays.append(None if value is None else as_array(value, info.dtype))
            except DriverError as error:
                raise at_input(error, position, info.name) from None
        wire.check_fits_message(arrays)
        request.handle = self._handle
        for array in arrays:
            wire.fill_tensor(request.inputs.add(), array)
        with self._connection.calling():
            response = self._connection.stub.Execute(request)
        if len(response.warnings) > self._warnings_shown:
            self._note_placement(response)
        return [wire.decode_tensor(each).copy() for each in response.outputs], response.timing

    def _note_placement(self, response: pb.PrepareResponse | pb.ExecuteResponse) -> None:
        self.placement = list(response.placement)
        fresh, self._warnings_shown = (
            response.warnings[self._warnings_shown :],
            len(response.warnings),
        )
        for message in fresh:
            warnings.warn(message, FallbackWarning, stacklevel=4)


class RemoteDevice(Device):
    def __init__(self, connection: _Connection) -> None:
        self._connection = connection

    def get_capabilities(self) -> Capabilities:
        with self._connection.calling():
            response = self._connection.stub.GetCapabilities(pb.GetCapabilitiesRequest())
        return wire.decode_capabilities(response)

    def explain_support(self, model: Model) -> list[OperationSupport]:
        request = pb.GetSupportedOperationsRequest(model=wire.encode_model(model))
        with self._connection.calling():
            response = self._connection.stub.GetSupportedOperations(request)
        return [wire.decode_support(each) for each in response.operations]

    def prepare(self, model: Model) -> PreparedModel:
        request = pb.PrepareRequest(model=wire.encode_model(model))
        with self._connection.calling():
            request.session = self._connection.session()
            response = self._connection.stub.Prepare(request)
        return RemotePreparedModel(self._connection, response)

    def close(self) -> None:
        self._connection.close()


def connect(address: str = DEFAULT_ADDRESS, timeout: float | None = 10) -> Device:
    """Connects to "unix:PATH" or "HOST:PORT", waiting up to `timeout` seconds for the service."""
    return RemoteDevice(_Connection(Address.parse(address), timeout))
