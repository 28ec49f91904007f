"""The driver behind a socket, with the interface that it has in process and the HAL's calls."""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from nndriver.client.background import in_thread, settle
from nndriver.client.binding import BoundModel, ModelName
from nndriver.client.connection import RECONNECT_SECONDS, Connection
from nndriver.client.credentials import Credentials, FilePath
from nndriver.client.hal_calls import RemoteBuffer
from nndriver.client.hal_requests import UNLIMITED, encoding, time_left_ns
from nndriver.client.prepared import RemotePreparedModel
from nndriver.client.transports.tensor_pool import LEAST_IN_PLACE_BYTES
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
from nndriver.model.content import SealedBytes
from nndriver.model.types import Array
from nndriver.model.wiring import Feedback, Wiring
from nndriver.transport import hal_cache, wire
from nndriver.transport.address import DEFAULT_ADDRESS, Address
from nndriver.transport.hal_cache import CacheFiles
from nndriver.transport.memory import SharedMemory
from nndriver.transport.uploads import Upload, options_message
from nndriver.v1 import driver_pb2 as pb


@dataclass(frozen=True)
class Role:
    """An input or an output in which a buffer may be used."""

    model: RemotePreparedModel | None
    index: int
    probability: float = 1.0


class RemoteDevice(Device):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._uploaded = weakref.WeakValueDictionary[int, BoundModel]()
        """The latest model that was prepared from each large file, by the `id` of its bytes."""

    def get_capabilities(self) -> Capabilities:
        connection, request = self._connection, pb.GetCapabilitiesRequest()
        response = connection.persist(
            lambda _: connection.session().call("GetCapabilities", request)
        )
        return wire.decode_capabilities(response)

    def explain_support(self, model: Model) -> list[OperationSupport]:
        message, attachment = Upload.of(model).message()
        request = pb.GetSupportedOperationsRequest(model=message)

        def attempt(interrupted: bool) -> list[OperationSupport]:
            request.interrupted = interrupted
            response = self._connection.session().call(
                "GetSupportedOperations", request, attachment
            )
            return [*map(wire.decode_support, response.operations)]

        return self._connection.persist(attempt)

    def prepare(
        self,
        model: Model,
        *,
        half: bool = False,
        priority: int = Priority.MEDIUM,
        feedback: Feedback = False,
        outputs: Sequence[str] | None = None,
    ) -> RemotePreparedModel:
        upload = Upload.of(model, half, Wiring.of(feedback, outputs))
        bound = BoundModel(self._connection, upload, level_of(Priority, priority))
        if sibling := self._uploaded.get(id(upload.content)):
            bound.share_upload_with(sibling)
        self._connection.persist(bound.prepare)
        if isinstance(upload.content, SealedBytes):
            self._uploaded[id(upload.content)] = bound
        variables = model.variables.read + model.variables.written
        return RemotePreparedModel(bound, bound.variables or variables)

    def open_model(
        self,
        name: str,
        *,
        version: int | str | None = None,
        priority: int = Priority.MEDIUM,
        signature: str | None = None,
        feedback: Feedback = False,
        outputs: Sequence[str] | None = None,
    ) -> RemotePreparedModel:
        require(
            isinstance(name, str) and name and name.isprintable(), f"{name!r} is not a model's name"
        )
        stated = "" if version is None else str(version)
        require(version is None or stated.isdecimal(), f"{version!r} is not a version's number")
        require(
            signature is None or (isinstance(signature, str) and signature.isprintable()),
            f"{signature!r} is not a signature's name",
        )
        wiring, options = Wiring.of(feedback, outputs), None
        if wiring or signature is not None:
            options = options_message(pb.Model(signature=signature), wiring)[0]
        source = ModelName(name, stated, options)
        bound = BoundModel(self._connection, source, level_of(Priority, priority))
        self._connection.persist(bound.prepare)
        return RemotePreparedModel(bound, bound.variables)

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
            model=Upload.of(model).message(inline=True)[0],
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
            cache=hal_cache.read_file(cache.model[0]),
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
        return RemoteBuffer(self._connection, request)

    def link_to_death(self, callback: Callable[[], None]) -> None:
        """It is called once, on a thread of its own, if the service goes before `close`."""
        if_alive = weakref.ref(self._connection)

        def notify() -> None:
            if (connection := if_alive()) and not connection.is_closed:
                callback()

        self._connection.once(self._connection.session).on_end(notify)

    def close(self) -> None:
        self._connection.close()

    def _host_bytes(self, size: int) -> Array | None:
        connection = self._connection
        if (
            size >= LEAST_IN_PLACE_BYTES
            and connection.persist(lambda _: connection.session()).slots
        ):
            return SharedMemory(size).array
        return None

    def _prepare_in_background(
        self, request: pb.PrepareRequest, cache_file: int | None
    ) -> Future[RemotePreparedModel]:
        connection = self._connection
        session, grpc = connection.once(connection.session), connection.grpc
        request.session = session.name
        call = connection.once(lambda: grpc.open_stream("PrepareInBackground", request))
        connection.once(lambda: grpc.next_message(call))

        def finish() -> RemotePreparedModel:
            response, bound = grpc.next_message(call).prepared, BoundModel(connection, None)
            bound.adopt(session, response)
            if cache_file is not None and not future.cancelled():
                hal_cache.write_file(cache_file, response.cache)
            return RemotePreparedModel(bound)

        future = Future[RemotePreparedModel]()
        future.add_done_callback(lambda done: done.cancelled() and call.cancel())
        in_thread("nndriver-prepare", lambda: settle(future, lambda: connection.once(finish)))
        return future


def _encode_role(role: Role) -> pb.BufferRole:
    if not isinstance(role.model, RemotePreparedModel):
        raise invalid("a role needs a model that this driver prepared")
    model = role.model.model
    name = model.connection.once(model.current).name
    return pb.BufferRole(model=name, index=role.index, probability=role.probability)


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
