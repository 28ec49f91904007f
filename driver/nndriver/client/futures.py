"""Calls that end later: prepares and fenced runs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from nndriver.backend.context import missed_deadline
from nndriver.client.connection import Connection
from nndriver.client.losses import CutOff
from nndriver.client.requests import BoundRequest, Result, optional_ns, time_left_ns
from nndriver.errors import DriverError, ErrorStatus, as_driver_error, require
from nndriver.v1 import driver_pb2 as pb

_Result = TypeVar("_Result")
_Message = TypeVar("_Message")


def beside_call(
    connection: Connection,
    call: Any,
    finish: Callable[[_Message], _Result],
) -> Future[_Result]:
    """For the last message of a stream, which takes a thread to read."""
    future = Future[_Result]()
    future.add_done_callback(lambda done: done.cancelled() and call.cancel())

    def read() -> None:
        last: Future[_Message] = Future()
        _settle(connection, last, lambda: next_message(call))
        if future.set_running_or_notify_cancel():
            _settle(connection, future, lambda: finish(last.result()))

    threading.Thread(None, read, "nndriver-call", daemon=True).start()
    return future


def next_message(call: Iterator[_Message]) -> _Message:
    message = next(call, None)
    if message is None:
        raise CutOff(ErrorStatus.DEVICE_UNAVAILABLE, "the service is stopping")
    return message


def run_fenced(
    connection: Connection,
    launch: pb.ExecuteRequest,
    bound: BoundRequest,
    fences: Sequence[Future[Any]],
    deadline_ns: int,
    duration_ns: int,
) -> Future[Result]:
    """The future is the run's own fence. It cannot be cancelled, since no write may follow it."""
    duration, fences = optional_ns(duration_ns, "a duration"), [*fences]
    require(not any(map(_has_failed, fences)), "an awaited fence has already failed")
    steps: SimpleQueue[pb.FencedStep | None] = SimpleQueue()
    steps.put(pb.FencedStep(launch=launch))
    try:
        with connection.calling():
            call: Any = connection.stub.ExecuteFenced(iter(steps.get, None))
            next_message(call)
    except BaseException:
        steps.put(None)
        raise

    def finish() -> Result:
        try:
            _wait(fences, call, deadline_ns)
            start = pb.FencedStart(contents=bound.contents(), duration_ns=duration)
        except DriverError:
            steps.put(None)
            call.exception()  # By then the service has emptied the run's buffers.
            raise
        steps.put(pb.FencedStep(start=start))
        steps.put(None)
        return bound.result(next_message(call))

    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()
    arguments = (connection, future, finish)
    threading.Thread(None, _settle, "nndriver-fence", arguments, daemon=True).start()
    return future


def _wait(fences: list[Future[Any]], call: Any, deadline_ns: int) -> None:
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


def _settle(connection: Connection, future: Future[_Result], finish: Callable[[], _Result]) -> None:
    try:
        with connection.calling():
            result = finish()
    except Exception as error:
        future.set_exception(as_driver_error(error))
    else:
        future.set_result(result)
