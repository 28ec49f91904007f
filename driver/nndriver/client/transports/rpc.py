"""Calls over gRPC, with their tensors inside the messages."""

import os
import secrets
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import chain
from queue import SimpleQueue
from typing import Any, cast

import grpc
from google.protobuf.message import Message

from nndriver.client.background import defer, settle
from nndriver.client.credentials import Credentials
from nndriver.client.transports.base import (
    RESPONSE_TYPES,
    Arrays,
    Fields,
    Lost,
    Outcome,
    Transport,
    call_message,
    checked,
    lost,
)
from nndriver.errors import DriverError, ErrorStatus, UnknownName, invalid
from nndriver.forking import new_lock
from nndriver.model.content import SealedBytes, chunks_of
from nndriver.transport import wire
from nndriver.transport.address import Address
from nndriver.transport.secrets import TOKEN_VARIABLE
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverStub

_OPTIONS = [
    *wire.MESSAGE_OPTIONS,
    *wire.PING_OPTIONS,
    # gRPC's defaults wait from one second to two minutes between attempts.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # A successor may have another address.
    ("grpc.use_local_subchannel_pool", 1),
]
_STATUSES = {code: status for status, code in reversed(wire.GRPC_CODES.items())}
# The last two are what a stream becomes when a proxy resets or truncates it.
_CUT_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
)


class GrpcTransport(Transport):
    """One channel, opened on first use. It belongs to the process that made it."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address, self._credentials = address, credentials
        self.client = secrets.token_hex(8)
        """Lets a balancer keep this client's calls together, and the service give them one turn."""
        self._metadata = ((wire.CLIENT_KEY, self.client), *credentials.metadata)
        self._lock = new_lock()
        self._opened: tuple[grpc.Channel, DriverStub] | None = None
        self._is_closed = False

    def call(
        self,
        method: str,
        request: Message,
        attachment: SealedBytes | None = None,
        timeout: float | None = None,
    ) -> Any:
        with self.translating_errors():
            if attachment is None:
                return self._method(method)(request, timeout, self._metadata)
            first = pb.Chunk(call=call_message(method, request, attachment))
            chunks = chain([first], (pb.Chunk(data=each) for each in chunks_of(attachment)))
            reply = self._method("CallInChunks")(chunks, timeout, self._metadata)
        return RESPONSE_TYPES[method].FromString(reply.response)

    def execute(self, fields: Fields, inputs: Arrays, output_bytes: int) -> Outcome:
        return outcome_of(self.call("Execute", inline_request(fields, inputs)))

    def start(self, fields: Fields, inputs: Arrays, output_bytes: int) -> Future[Outcome]:
        with self.translating_errors():
            request = inline_request(fields, inputs)
            call = self._method("Execute").future(request, None, self._metadata)
        future = Future[Outcome]()

        def result(done: Any) -> Outcome:
            with self.translating_errors():
                return outcome_of(done.result())

        future.add_done_callback(lambda done: done.cancelled() and call.cancel())
        call.add_done_callback(lambda done: settle(future, lambda: result(done)))
        return future

    def open_stream(self, method: str, request: object) -> Any:
        """gRPC's own call, to be read with `next_message`."""
        with self.translating_errors():
            return self._method(method)(request, None, self._metadata)

    def next_message(self, call: Iterator[Any]) -> Any:
        with self.translating_errors():
            message = next(call, None)
        if message is None:
            raise lost(self.address, "the service is stopping")
        return message

    def close(self) -> None:
        with self._lock:
            self._is_closed, opened = True, self._opened
        if opened:
            defer(opened[0].close)  # After an interrupt inside gRPC, this might never return.

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.FutureCancelledError:
            raise lost(self.address, "it was cancelled") from None
        except grpc.RpcError as error:
            error.__traceback__ = None  # gRPC keeps it in a cycle, and it would keep a model.
            raise self._error_of(cast(grpc.Call, error)) from None
        except ValueError:  # How gRPC refuses a call on a closed channel.
            if not self._is_closed:
                raise
            raise lost(self.address, "the channel is closed", Lost) from None

    def _method(self, name: str) -> Any:
        with self._lock:
            if self._is_closed:
                raise lost(self.address, "the channel is closed", Lost)
            if self._opened is None:
                proxy = ("grpc.enable_http_proxy", int(not self.address.is_local))
                channel = self._credentials.channel([*_OPTIONS, proxy])
                self._opened = channel, DriverStub(channel)
            return getattr(self._opened[1], name)

    def _error_of(self, call: grpc.Call) -> DriverError:
        code, details = call.code(), call.details() or ""
        trailers = dict(cast(Sequence[tuple[str, str]], call.trailing_metadata() or ()))
        if status := trailers.get(wire.STATUS_KEY):
            kind = UnknownName if wire.UNKNOWN_KEY in trailers else DriverError
            return kind(ErrorStatus[status], details)
        if code is grpc.StatusCode.UNAUTHENTICATED:
            advice = f"see token or {TOKEN_VARIABLE}"
            return invalid(f"{self.address} refused this client: {details}; {advice}")
        loss = lost(self.address, details)
        # gRPC gives a proxy's ENHANCE_YOUR_CALM the code of a message that is too large.
        if code in _CUT_CODES or "RST_STREAM" in details:
            return loss
        return DriverError(_STATUSES.get(code, ErrorStatus.GENERAL_FAILURE), loss.message)


class GrpcBurst(Transport):
    """Sends runs on one open stream, at less than half the cost of a call each."""

    def __init__(self, channel: GrpcTransport) -> None:
        self.channel = channel
        self._lock = new_lock()
        self._requests: SimpleQueue[Message | None] = SimpleQueue()
        self._responses = channel.open_stream("ExecuteBurst", iter(self._requests.get, None))
        self._end = weakref.finalize(
            self, _end_stream, self._requests, self._responses, os.getpid()
        )
        self._end.atexit = False

    @property
    def is_open(self) -> bool:
        return self._end.alive and not self._responses.done()

    def call(self, method: str, request: Message, attachment: SealedBytes | None = None) -> Any:
        if method != "Execute" or attachment is not None:
            return self.channel.call(method, request, attachment)
        with self._lock:
            if not self.is_open:
                raise lost(self.channel.address, "the burst has ended", Lost)
            try:
                self._requests.put(request)
                response = self.channel.next_message(self._responses)
            except BaseException:  # The next answer would be the wrong run's.
                self.close()
                raise
        return checked(response)

    def execute(self, fields: Fields, inputs: Arrays, output_bytes: int) -> Outcome:
        return outcome_of(self.call("Execute", inline_request(fields, inputs)))

    def start(self, fields: Fields, inputs: Arrays, output_bytes: int) -> Future[Outcome]:
        return self.channel.start(fields, inputs, output_bytes)

    def close(self) -> None:
        self._end()


def _end_stream(requests: SimpleQueue[Message | None], call: Any, owner: int) -> None:
    if owner == os.getpid():
        requests.put(None)
        defer(call.cancel)


def inline_request(fields: Fields, inputs: Arrays) -> pb.ExecuteRequest:
    wire.check_fits_message(inputs)
    request = pb.ExecuteRequest(**fields)
    for array in inputs:
        wire.fill_tensor(request.inputs.add(), array)
    return request


def outcome_of(response: pb.ExecuteResponse) -> Outcome:
    return response, [wire.decode_tensor(each).copy() for each in response.outputs]
