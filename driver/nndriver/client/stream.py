"""A stream behind a socket. Its variables live in one session, and end with it."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from nndriver.client.connection import Connection
from nndriver.client.losses import Lost
from nndriver.client.session import Handle, OutOfReach
from nndriver.errors import DriverError, ErrorStatus, invalid
from nndriver.interface import Inputs, Stream
from nndriver.model.subgraph import VARIABLE_TENSOR_PREFIX
from nndriver.model.types import Array
from nndriver.v1 import driver_pb2 as pb

if TYPE_CHECKING:
    from nndriver.client.model import RemotePreparedModel


class RemoteVariables:
    """Of all the streams that share them. The service frees them when this is dropped."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._lock = threading.Lock()
        self._handle: Handle | None = None
        """None for as long as no model has variables."""
        self._spoiled = ""
        """The handle of variables that a run may or may not have changed."""
        self._has_resources = False

    def join(self, names: tuple[str, ...]) -> None:
        with self._lock:
            self._has_resources |= not all(x.startswith(VARIABLE_TENSOR_PREFIX) for x in names)
            if self._handle is None:
                self._open()

    def execute(self, prepared: "RemotePreparedModel", inputs: Inputs) -> list[Array]:
        prepared.check_usable()
        handle, arrays = self._handle, prepared.arrays(inputs)
        assert handle is not None
        session = handle.session

        def bind(_: bool) -> str:
            if not self._is_intact(handle):
                raise self._loss()
            return prepared.bind_at_home(session).name

        def run() -> list[Array]:
            prepared.check_usable()
            request = pb.ExecuteRequest(handle=model, stream=handle.name)
            tray = prepared.load(session.sharing, request, arrays)
            return prepared.unload(session.sharing, self.connection.execute(request), tray)

        model = self.connection.persist(bind)
        try:
            return session.at_home(run)
        except Lost:
            self._spoiled = handle.name
            raise self._loss() from None

    def reset(self, keep_resources: bool) -> None:
        with self._lock:
            self.connection.check_open()
            if (handle := self._handle) is None:
                return
            if self._is_intact(handle):
                request = pb.ResetStreamRequest(handle=handle.name, keep_resources=keep_resources)
                with suppress(Lost, OutOfReach):
                    return handle.session.at_home(lambda: self._send_reset(request))
                self._spoiled = handle.name
            if keep_resources and self._has_resources:
                raise self._loss("its resource variables cannot be kept")
            self._open()

    def _send_reset(self, request: pb.ResetStreamRequest) -> None:
        with self.connection.calling():
            self.connection.stub.ResetStream(request)

    def _open(self) -> None:
        connection = self.connection

        def attempt(_: bool) -> Handle:
            session = connection.session()

            def call() -> Handle:
                with connection.calling():
                    opened = connection.stub.OpenStream(pb.OpenStreamRequest(session=session.name))
                return Handle(session, opened.handle)

            return session.at_home(call)

        try:
            self._handle = connection.persist(attempt)
        except OutOfReach:  # If the balancer has only moved this client, a new session works.
            self._handle = connection.persist(attempt)

    def _is_intact(self, handle: Handle) -> bool:
        return handle.session.is_open and handle.name != self._spoiled

    def _loss(self, advice: str = "reset() starts it afresh") -> DriverError:
        return DriverError(
            ErrorStatus.DEVICE_UNAVAILABLE,
            f"the stream's state is lost, since the service at {self.connection.address} "
            f"has stopped or was cut off; {advice}",
        )


class RemoteStream(Stream):
    def __init__(self, prepared: "RemotePreparedModel", sharing: Stream | None) -> None:
        if sharing is None:
            variables = RemoteVariables(prepared.connection)
        elif (
            isinstance(sharing, RemoteStream) and sharing._held().connection is prepared.connection
        ):
            variables = sharing._held()
        else:
            raise invalid("streams can share variables only within one device")
        prepared.connection.check_open()
        names = prepared.variable_names
        self._is_stateful = names is None or bool(names)
        if self._is_stateful:
            variables.join(names or ())
        self._prepared = prepared
        self._variables: RemoteVariables | None = variables

    def execute(self, inputs: Inputs) -> list[Array]:
        variables = self._held()
        if self._is_stateful:
            return variables.execute(self._prepared, inputs)
        return self._prepared.execute(inputs)

    def reset(self, *, keep_resources: bool = False) -> None:
        self._held().reset(keep_resources)

    def close(self) -> None:
        self._variables = None

    def _held(self) -> RemoteVariables:
        if self._variables is None:
            raise invalid("the stream has been closed")
        return self._variables
