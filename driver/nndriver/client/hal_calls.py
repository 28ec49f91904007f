"""The HAL's calls. As on Android, none is repeated once the service has gone."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import numpy as np

from nndriver.client.background import in_thread, settle
from nndriver.client.binding import BoundModel
from nndriver.client.connection import Connection
from nndriver.client.hal_requests import (
    UNLIMITED,
    BoundRequest,
    Options,
    Request,
    Result,
    encoding,
    optional_ns,
    time_left_ns,
)
from nndriver.client.session import Handle
from nndriver.client.transports.base import Transport
from nndriver.errors import DriverError, ErrorStatus, missed_deadline, require
from nndriver.transport import wire
from nndriver.transport.memory import SharedMemory
from nndriver.v1 import driver_pb2 as pb

Fences = Sequence[Future[Any]]


def run_request(
    model: BoundModel,
    request: Request,
    options: Options,
    burst: Callable[[], Transport] | None = None,
) -> Result:
    def call() -> Result:
        binding, bound = model.current(), _bind(model, request, options)
        bound.message.contents.extend(bound.contents())
        transport = binding.session.transport(binding.name, burst)
        return bound.result(transport.call("Execute", bound.message))

    return model.connection.once(call)


def run_fenced(
    model: BoundModel, request: Request, fences: Fences, options: Options, duration_ns: int
) -> Future[Result]:
    bound = _bind(model, request, options)
    return _launch(model.connection, bound.message, bound, fences, options.deadline_ns, duration_ns)


class RemoteExecution:
    """A request and its settings, which the service has checked once."""

    def __init__(self, model: BoundModel, request: Request, options: Options) -> None:
        self._connection = model.connection
        self._bound = bound = _bind(model, request, replace(options, deadline_ns=UNLIMITED))
        session = model.binding.session
        response = model.connection.once(lambda: session.call("CreateExecution", bound.message))
        self._handle = Handle(session, response.handle)

    def execute(self, deadline_ns: int = UNLIMITED) -> Result:
        request, handle = self._request(deadline_ns), self._handle
        request.contents.extend(self._bound.contents())
        return self._bound.result(
            self._connection.once(
                lambda: handle.session.transport(handle.name).call("Execute", request)
            )
        )

    def execute_fenced(
        self, wait_for: Fences = (), deadline_ns: int = UNLIMITED, duration_ns: int = UNLIMITED
    ) -> Future[Result]:
        launch = self._request(deadline_ns)
        return _launch(self._connection, launch, self._bound, wait_for, deadline_ns, duration_ns)

    def release(self) -> None:
        self._handle.release()

    def _request(self, deadline_ns: int) -> pb.ExecuteRequest:
        return pb.ExecuteRequest(execution=self._handle.name, timeout_ns=time_left_ns(deadline_ns))


class RemoteBuffer:
    """A tensor that the service keeps between the runs that write and read it."""

    def __init__(self, connection: Connection, request: pb.AllocateRequest) -> None:
        self._connection, session = connection, connection.once(connection.session)
        request.session = session.name
        response = connection.once(lambda: session.call("Allocate", request))
        self._handle, self.token = Handle(session, response.handle), int(response.token)

    def copy_from(self, memory: SharedMemory, dimensions: Sequence[int] = ()) -> None:
        wire.check_fits_message([memory.array])
        with encoding():
            request = pb.WriteBufferRequest(
                handle=self._handle.name, data=memory.array.tobytes(), dimensions=dimensions
            )
        self._connection.once(lambda: self._handle.session.call("WriteBuffer", request))

    def copy_to(self, memory: SharedMemory) -> None:
        request = pb.ReadBufferRequest(handle=self._handle.name, size=memory.size)
        response = self._connection.once(lambda: self._handle.session.call("ReadBuffer", request))
        memory.array[...] = np.frombuffer(response.data, np.uint8)

    def release(self) -> None:
        self._handle.release()


def _bind(model: BoundModel, request: Request, options: Options) -> BoundRequest:
    binding = model.connection.once(model.current)
    return BoundRequest(binding.session, binding.name, request, options)


def _launch(
    connection: Connection,
    launch: pb.ExecuteRequest,
    bound: BoundRequest,
    fences: Fences,
    deadline_ns: int,
    duration_ns: int,
) -> Future[Result]:
    """The future is the run's own fence. It cannot be cancelled, since no write may follow it."""
    duration, fences, grpc = optional_ns(duration_ns, "a duration"), [*fences], connection.grpc
    require(not any(map(_has_failed, fences)), "an awaited fence has already failed")
    steps: SimpleQueue[pb.FencedStep | None] = SimpleQueue()
    steps.put(pb.FencedStep(launch=launch))
    try:
        call = connection.once(lambda: grpc.open_stream("ExecuteFenced", iter(steps.get, None)))
        connection.once(lambda: grpc.next_message(call))
    except BaseException:
        steps.put(None)
        raise

    def finish() -> Result:
        try:
            _wait(fences, call, deadline_ns)
            start = pb.FencedStart(contents=bound.contents(), duration_ns=duration)
        except DriverError:
            steps.put(None)
            with grpc.translating_errors():
                call.exception()  # By then the service has emptied the run's buffers.
            raise
        steps.put(pb.FencedStep(start=start))
        steps.put(None)
        return bound.result(grpc.next_message(call))

    future = Future[Result]()
    future.set_running_or_notify_cancel()
    in_thread("nndriver-fence", lambda: settle(future, lambda: connection.once(finish)))
    return future


def _wait(fences: Fences, call: Any, deadline_ns: int) -> None:
    """Until all have fired, or the call has ended."""
    changed = threading.Event()
    for each in (*fences, call):
        each.add_done_callback(lambda _: changed.set())
    while True:
        changed.clear()
        have_fired = all(each.done() for each in fences)
        if any(map(_has_failed, fences)):
            raise DriverError(ErrorStatus.GENERAL_FAILURE, "an awaited fence has failed")
        if have_fired or call.done():
            return
        left = time_left_ns(deadline_ns)
        if left == 0:
            raise missed_deadline()
        changed.wait(None if left is None else min(left / 1e9, 3600))


def _has_failed(fence: Future[Any]) -> bool:
    return fence.done() and (fence.cancelled() or fence.exception() is not None)
