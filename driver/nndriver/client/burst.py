"""A burst behind a socket: a queue in shared memory on the same host, and a stream elsewhere."""

import os
import socket
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from nndriver.client.futures import next_message
from nndriver.client.losses import Lost
from nndriver.client.requests import DEFAULT_OPTIONS, Options, Request, Result
from nndriver.client.run import Run
from nndriver.client.sharing import Sharing, Tray
from nndriver.errors import DriverError, UnknownName, invalid
from nndriver.interface import Burst, Inputs
from nndriver.model.types import Array
from nndriver.transport import wire
from nndriver.transport.channel import CLIENT, Channel
from nndriver.v1 import driver_pb2 as pb

if TYPE_CHECKING:
    from nndriver.client.model import RemotePreparedModel

_CLOSE_SECONDS = 1


class RemoteBurst(Burst):
    """Once it has been lost, it hands its runs to a successor, which may be of the other kind."""

    def __init__(self, prepared: "RemotePreparedModel", end: Callable[[], object]) -> None:
        self._prepared = prepared
        self._lock = threading.Lock()
        self._end = weakref.finalize(self, end)
        self._end.atexit = False
        self._failure: tuple[type[DriverError], tuple[Any, ...]] | None = None
        self._succession = threading.Lock()
        self._successor: RemoteBurst | None = None
        self._is_closed = False

    def execute(self, inputs: Inputs) -> list[Array]:
        current = self._successor or self
        try:
            return current.run(inputs)
        except Lost as loss:
            current._give_up(loss)
            outputs, _ = Run(self._prepared, inputs).repeat(loss)
        with self._succession, suppress(DriverError):
            if current is (self._successor or self) and not self._is_closed:
                self._successor = open_burst(self._prepared)
        return outputs

    def execute_request(self, request: Request, options: Options = DEFAULT_OPTIONS) -> Result:
        current = self._successor or self
        with current._lock:
            bound = self._prepared.bind(request, options)
            return bound.result(current._call(bound.with_contents()))

    @property
    def is_open(self) -> bool:
        return self._failure is None

    def close(self) -> None:
        with self._succession:
            self._is_closed, current = True, self._successor or self
            current._failure = DriverError, invalid("the burst has been closed").args
            current._end()

    def _give_up(self, error: DriverError) -> None:
        kind = Lost if isinstance(error, Lost) else DriverError  # No later run begins.
        self._failure = self._failure or (kind, error.args)
        self._end()

    def _call(self, request: pb.ExecuteRequest) -> pb.ExecuteResponse:
        return self._checked(self._exchanging(self._exchange, request))

    def _exchanging(self, exchange: Callable[[Any], Any], message: object) -> Any:
        """After an exchange that was cut short, the next answer would be the wrong run's."""
        if self._failure is None:
            try:
                try:
                    return exchange(message)
                except BrokenPipeError:  # The service had gone before it could be woken.
                    raise self._prepared.connection.lost("the burst has ended", Lost) from None
                except OSError as error:
                    raise self._prepared.connection.lost(str(error)) from None
            except DriverError as error:
                if self._failure is None:
                    self._give_up(error)
                    raise
            except BaseException:
                self._give_up(invalid("the burst was interrupted, and has been closed"))
                raise
        raise self._why_ended()

    def _why_ended(self) -> DriverError:
        assert self._failure is not None
        kind, arguments = self._failure
        return kind(*arguments)

    def _checked(self, response: pb.ExecuteResponse) -> pb.ExecuteResponse:
        if response.HasField("failure"):
            raise wire.decode_failure(response.failure)
        return response

    @abstractmethod
    def run(self, inputs: Inputs) -> list[Array]:
        """Once, and in this very burst."""

    @abstractmethod
    def _exchange(self, request: pb.ExecuteRequest) -> pb.ExecuteResponse: ...


class StreamBurst(RemoteBurst):
    def __init__(self, prepared: "RemotePreparedModel") -> None:
        requests: SimpleQueue[Any] = SimpleQueue()
        with prepared.connection.calling():
            call: Any = prepared.connection.stub.ExecuteBurst(iter(requests.get, None))
        self._requests, self._responses = requests, call

        defer = prepared.connection.defer

        def end() -> None:
            requests.put(None)
            defer(call.cancel)

        super().__init__(prepared, end)

    def run(self, inputs: Inputs) -> list[Array]:
        with self._lock:
            self._prepared.check_usable()
            if self._failure:
                raise self._why_ended()
            return Run(self._prepared, inputs).execute_in_burst(self._call)

    def _exchange(self, request: pb.ExecuteRequest) -> pb.ExecuteResponse:
        if self._responses.done():
            raise self._prepared.connection.lost("the burst has ended", Lost)
        self._requests.put(request)
        with self._prepared.connection.calling():
            response: pb.ExecuteResponse = next_message(self._responses)
        return response


class SharedBurst(RemoteBurst):
    """While shapes stay the same, a run is two copies and two words: there is no message."""

    def __init__(
        self,
        prepared: "RemotePreparedModel",
        sharing: Sharing,
        handle: str,
        link: socket.socket,
        descriptor: int,
        spins: bool,
    ) -> None:
        self._sharing, self._handle = sharing, handle
        os.set_inheritable(descriptor, False)
        self._channel = Channel(link, descriptor, CLIENT, lambda: spins)
        # Closed only with the channel, since another thread may be using them when the burst ends.
        weakref.finalize(self._channel, os.close, descriptor)
        weakref.finalize(self._channel, link.close)
        self._link, self._owner = link, os.getpid()
        self.hang_up = partial(_hang_up, link, self._owner)
        """A run in flight fails as if the service had gone."""
        super().__init__(prepared, self.hang_up)
        self.tray = Tray()
        self._message = b""
        self._response = pb.ExecuteResponse()
        self._usual: list[object] | None = None
        """The types and shapes for which the last message, and these views, still hold."""
        self._inputs: list[Array] = []
        self._outputs: list[Array] = []

    def run(self, inputs: Inputs) -> list[Array]:
        with self._lock:
            self._prepared.check_usable()
            if type(inputs) is not list or self._usual != [
                type(each) is np.ndarray and (each.dtype, each.shape) for each in inputs
            ]:
                return self._run_anew(inputs)
            for position, view in enumerate(self._inputs):
                view[...] = inputs[position]
            if answer := self._exchanging(self._round_trip, b""):
                self._response = pb.ExecuteResponse.FromString(answer)
                self._read(self._checked(self._response))
            return [view.copy() for view in self._outputs]

    def close_and_wait(self) -> None:
        """Until the service has closed its end, and so no longer keeps the model."""
        if os.getpid() == self._owner:
            with suppress(OSError):
                self._link.shutdown(socket.SHUT_WR)
                self._link.settimeout(_CLOSE_SECONDS)
                while self._link.recv(1):
                    pass
        self.close()

    def _run_anew(self, inputs: Inputs) -> list[Array]:
        prepared, request = self._prepared, pb.ExecuteRequest(handle=self._handle)
        self._usual = None
        arrays = prepared.arrays(inputs)
        self._inputs = self.tray.load(self._sharing, request, arrays, prepared.output_bytes)
        try:
            response = self._call(request)
        except UnknownName as error:  # The model has moved to another session.
            raise prepared.connection.lost(error.message, Lost) from None
        if len(self._inputs) == len(arrays):
            self._usual = [(each.dtype, each.shape) for each in self._inputs]
        self._read(response)
        return [view.copy() for view in self._outputs]

    def _read(self, response: pb.ExecuteResponse) -> None:
        usual, self._usual = self._usual, None  # A warning may be raised as an error.
        self._outputs = self._prepared.views(response, self.tray)
        if all(each.HasField("place") for each in response.outputs):  # Or the tray must grow.
            self._usual = usual

    def _exchange(self, request: pb.ExecuteRequest) -> pb.ExecuteResponse:
        message, self._usual = request.SerializeToString(), None
        answer = self._round_trip(b"" if message == self._message else message)
        self._message = message
        if answer:
            self._response = pb.ExecuteResponse.FromString(answer)
        return self._response

    def _round_trip(self, message: bytes) -> bytes:
        self._channel.post(message)
        return self._channel.take()


def _hang_up(link: socket.socket, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares the socket.
        with suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)


def open_burst(prepared: "RemotePreparedModel") -> RemoteBurst:
    prepared.check_usable()
    binding = prepared.binding
    session = binding.session
    if session.shares_memory and (
        burst := open_shared_burst(prepared, session.sharing, binding.name)
    ):
        return burst
    return StreamBurst(prepared)


def open_shared_burst(
    prepared: "RemotePreparedModel", sharing: Sharing, handle: str
) -> SharedBurst | None:
    answer = sharing.ask(handle, [])
    if answer is None:
        return None
    link, response, (descriptor,) = answer
    return SharedBurst(prepared, sharing, handle, link, descriptor, response.spin)
