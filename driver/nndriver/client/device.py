"""The driver behind a socket, with the interface that it has in process and the HAL's calls."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from nndriver.client.binding import Recipe, session_for_models
from nndriver.client.burst import RemoteBurst as RemoteBurst
from nndriver.client.connection import RECONNECT_SECONDS, Connection
from nndriver.client.credentials import Credentials, FilePath
from nndriver.client.futures import beside_call, next_message
from nndriver.client.model import RemoteExecution as RemoteExecution
from nndriver.client.model import RemotePreparedModel as RemotePreparedModel
from nndriver.client.requests import UNLIMITED, CacheFiles, Role, encoding, time_left_ns
from nndriver.client.session import Handle, Session
from nndriver.client.sharing import LEAST_IN_PLACE_BYTES
from nndriver.errors import invalid, require
from nndriver.formats.model import Model
from nndriver.interface import (
    Capabilities,
    Device,
    OperationSupport,
    Preference,
    Priority,
    level_of,
)
from nndriver.model.types import Array
from nndriver.transport import cache as caching
from nndriver.transport import wire
from nndriver.transport.address import DEFAULT_ADDRESS, Address
from nndriver.transport.memory import SharedMemory
from nndriver.v1 import driver_pb2 as pb


class RemoteBuffer:
    def __init__(
        self, connection: Connection, session: Session, response: pb.AllocateResponse
    ) -> None:
        self._connection = connection
        self._handle = Handle(session, response.handle)
        self.token = response.token

    def copy_from(self, memory: SharedMemory, dimensions: Sequence[int] = ()) -> None:
        wire.check_fits_message([memory.array])
        with encoding():
            request = pb.WriteBufferRequest(
                handle=self._handle.name, data=memory.array.tobytes(), dimensions=dimensions
            )
        with self._connection.calling():
            self._connection.stub.WriteBuffer(request)

    def copy_to(self, memory: SharedMemory) -> None:
        request = pb.ReadBufferRequest(handle=self._handle.name, size=memory.size)
        with self._connection.calling():
            response = self._connection.stub.ReadBuffer(request)
        memory.array[...] = np.frombuffer(response.data, np.uint8)

    def release(self) -> None:
        self._handle.release()


class RemoteDevice(Device):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get_capabilities(self) -> Capabilities:
        def attempt(_: bool) -> Capabilities:
            with self._connection.calling():
                response = self._connection.stub.GetCapabilities(pb.GetCapabilitiesRequest())
            return wire.decode_capabilities(response)

        return self._connection.persist(attempt)

    def explain_support(self, model: Model) -> list[OperationSupport]:
        request = pb.GetSupportedOperationsRequest(model=wire.encode_model(model))

        def attempt(interrupted: bool) -> list[OperationSupport]:
            request.interrupted = interrupted
            with self._connection.calling():
                response = self._connection.stub.GetSupportedOperations(request)
            return [wire.decode_support(each) for each in response.operations]

        return self._connection.persist(attempt)

    def prepare(
        self, model: Model, *, half: bool = False, priority: int = Priority.MEDIUM
    ) -> RemotePreparedModel:
        connection, recipe = self._connection, Recipe(model, half, level_of(Priority, priority))

        def attempt(interrupted: bool) -> RemotePreparedModel:
            session = connection.session()
            response = recipe.prepare(connection, session_for_models(session), interrupted)
            return RemotePreparedModel(connection, session, response, recipe)

        return connection.persist(attempt)

    def prepare_in_background(
        self,
        model: Model,
        *,
        half: bool = False,
        preference: int = Preference.FAST_SINGLE_ANSWER,
        priority: int = Priority.MEDIUM,
        deadline_ns: int = UNLIMITED,
        cache: CacheFiles | None = None,
    ) -> Future[RemotePreparedModel]:
        """Bad arguments raise at once. Keep the cache files open until the future is done."""
        request = pb.PrepareRequest(
            model=wire.encode_model(model),
            half=half,
            preference=level_of(Preference, preference),
            priority=level_of(Priority, priority),
            timeout_ns=time_left_ns(deadline_ns),
        )
        if cache is None or not cache.has_right_counts:
            return self._prepare_in_background(request, None)
        request.cache_token = bytes(cache.token)
        return self._prepare_in_background(request, cache.model[0])

    def prepare_from_cache(
        self, cache: CacheFiles, *, deadline_ns: int = UNLIMITED
    ) -> Future[RemotePreparedModel]:
        require(cache.has_right_counts, "a cache is 1 model file and no data files")
        request = pb.PrepareRequest(
            timeout_ns=time_left_ns(deadline_ns),
            cache_token=bytes(cache.token),
            cache=caching.read_file(cache.model[0]),
        )
        return self._prepare_in_background(request, None)

    def allocate(
        self, dimensions: Sequence[int], input_roles: Sequence[Role], output_roles: Sequence[Role]
    ) -> RemoteBuffer:
        with encoding():
            request = pb.AllocateRequest(
                dimensions=dimensions,
                input_roles=[*map(_encode_role, input_roles)],
                output_roles=[*map(_encode_role, output_roles)],
            )
        connection, session = self._connection, self._connection.session()
        request.session = session.name
        with connection.calling():
            return RemoteBuffer(connection, session, connection.stub.Allocate(request))

    def link_to_death(self, callback: Callable[[], None]) -> None:
        """It is called once, on a thread of its own, if the service goes before `close`."""
        self._connection.link_to_death(callback)

    def close(self) -> None:
        self._connection.close()

    def _host_bytes(self, size: int) -> Array | None:
        connection = self._connection
        is_shared = (
            size >= LEAST_IN_PLACE_BYTES
            and connection.persist(lambda _: connection.session()).shares_memory
        )
        return SharedMemory(size).array if is_shared else None

    def _prepare_in_background(
        self, request: pb.PrepareRequest, cache_file: int | None
    ) -> Future[RemotePreparedModel]:
        connection, session = self._connection, self._connection.session()
        request.session = session.name
        with connection.calling():
            call = connection.stub.PrepareInBackground(request)
            next_message(call)

        def finish(last: pb.PrepareProgress) -> RemotePreparedModel:
            if cache_file is not None:
                caching.write_file(cache_file, last.prepared.cache)
            return RemotePreparedModel(connection, session, last.prepared)

        return beside_call(connection, call, finish)


def _encode_role(role: Role) -> pb.BufferRole:
    if not isinstance(role.model, RemotePreparedModel):
        raise invalid("a role needs a model that this driver prepared")
    return pb.BufferRole(
        model=role.model.held_name(), index=role.index, probability=role.probability
    )


def connect(
    address: str = DEFAULT_ADDRESS,
    timeout: float | None = 10,
    *,
    shared_memory: bool = True,
    reconnect: float = RECONNECT_SECONDS,
    token: str | None = None,
    tls: bool | None = None,
    tls_ca: FilePath | None = None,
    tls_cert: FilePath | None = None,
    tls_key: FilePath | None = None,
) -> RemoteDevice:
    """Connects to "unix:PATH" or "HOST:PORT", waiting up to `timeout` seconds for the service.

    On the service's host, tensors go through shared memory unless `shared_memory` is false.
    If the service goes, a call that holds no state is repeated for up to `reconnect` seconds.
    `token` and the three PEM files default to NNDRIVER_TOKEN and NNDRIVER_TLS_CA, _CERT and _KEY.
    Any of the files turns TLS on, and so does `tls=True`, which alone trusts the system's roots.
    """
    parsed = Address.parse(address)
    credentials = Credentials(parsed, token, tls, tls_ca, tls_cert, tls_key)
    return RemoteDevice(Connection(parsed, credentials, timeout, shared_memory, reconnect))
