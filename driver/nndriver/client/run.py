"""One run that leaves no state behind, and so can be sent again, or to any replica."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from nndriver.backend.context import missed_deadline
from nndriver.client.losses import Lost
from nndriver.client.sharing import Tray, load_inline
from nndriver.errors import DriverError, ErrorStatus, UnknownName, as_driver_error
from nndriver.interface import Inputs
from nndriver.model.types import Array
from nndriver.transport.threads import Threads
from nndriver.v1 import driver_pb2 as pb

if TYPE_CHECKING:
    from nndriver.client.model import RemotePreparedModel

_LONGEST_SECONDS = 2**32
_MOST_EXTRA_UPLOADS = 8

Exchange = Callable[[pb.ExecuteRequest], pb.ExecuteResponse]
Outcome = tuple[list[Array], pb.ExecuteResponse]

_repeaters = Threads(1024)
"""For asynchronous runs, and only once one has failed to arrive."""


def nanoseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(min(seconds, _LONGEST_SECONDS) * 1e9)


class Uploads:
    """Says which runs by key carry the model.

    A round robin sends an upload to the replica after the one that lacked the model, perhaps every
    time. So each further miss has one more of the next runs carry it too.
    """

    def __init__(self) -> None:
        self._misses = self._due = 0

    def note_miss(self) -> None:
        self._due = min(self._misses, _MOST_EXTRA_UPLOADS)
        self._misses += 1

    def take(self) -> bool:
        if self._due <= 0:
            return False
        self._due -= 1
        return True


class Run:
    def __init__(self, prepared: "RemotePreparedModel", inputs: Inputs, **options: Any) -> None:
        """`options` are fields of the request."""
        prepared.check_usable()
        self._prepared, self._options = prepared, options
        self._arrays = prepared.arrays(inputs)
        """Kept, since the service may read them where they lie."""
        self._deadline = math.inf
        self._is_interrupted = self._uploads = self._is_in_burst = False

    def execute(self) -> Outcome:
        try:
            return self._send(self._exchange)
        except Lost as loss:
            return self.repeat(loss)

    def execute_in_burst(self, exchange: Exchange) -> list[Array]:
        self._is_in_burst = True
        return self._send(exchange)[0]

    def repeat(self, loss: Lost) -> Outcome:
        def attempt(interrupted: bool) -> Outcome:
            self._is_interrupted = interrupted
            self._rebind()
            return self._send(self._exchange)

        return self._prepared.connection.recover(loss, attempt, self._check, self._deadline)

    def _check(self) -> None:
        self._prepared.check_usable()

    def _rebind(self) -> None:
        self._prepared.rebind(self._is_interrupted)

    def _exchange(self, request: pb.ExecuteRequest) -> pb.ExecuteResponse:
        return self._prepared.connection.execute(request)

    def _send(self, exchange: Exchange) -> Outcome:
        """By its handle, or where that is unknown by its key, or else with the model itself."""
        while True:
            request = self._request()
            try:
                return self._outcome(exchange(request))
            except UnknownName as error:
                self._note_unknown(error)

    def _request(self) -> pb.ExecuteRequest:
        prepared, binding = self._prepared, self._prepared.binding
        self._session = session = binding.session
        session.check_open()
        self._is_portable = session.is_spread
        request = pb.ExecuteRequest(**self._options)
        if self._deadline < math.inf:
            request.timeout_ns = nanoseconds(max(self._deadline - time.monotonic(), 0)) or 0
        if self._is_interrupted:
            request.interrupted = True
        if self._is_portable and not self._uploads and not self._is_in_burst:
            self._uploads = prepared.uploads.take()
        if self._uploads:
            request.upload.CopyFrom(prepared.upload())
        elif self._is_portable or (self._is_interrupted and not binding.is_cleared):
            # The service heeds `interrupted` only with a key, and an older one has none.
            request.handle = binding.key or binding.name
        else:
            request.handle = binding.name
        self._tray: Tray | None = None
        if self._is_portable or self._is_in_burst:
            load_inline(request, self._arrays)
        else:
            self._tray = prepared.load(session.sharing, request, self._arrays)
        return request

    def _outcome(self, response: pb.ExecuteResponse) -> Outcome:
        return self._prepared.unload(self._session.sharing, response, self._tray), response

    def _note_unknown(self, error: UnknownName) -> None:
        self._check()
        if not self._is_portable:
            self._session.note_unknown()
            return
        if self._uploads:
            raise error
        self._uploads = True
        if not self._is_in_burst:  # That stays with one replica.
            self._prepared.uploads.note_miss()


class AsyncRun(Run):
    """It takes a thread only if it has to be sent again."""

    def start(self, timeout: float | None) -> Future[list[Array]]:
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._future = future = Future[list[Array]]()
        self._calls: list[Any] = []
        calls = self._calls
        future.add_done_callback(lambda done: done.cancelled() and [c.cancel() for c in calls])
        try:
            call = self._begin(self._request())
        except DriverError as error:
            self._go_on(error)
        else:
            pending = [self]  # Emptied, or the call and this would keep each other.
            call.add_done_callback(lambda done: pending.pop()._arrive(done))
        return future

    def _arrive(self, call: Any) -> None:
        try:
            response = self._result(call)
        except Exception as error:
            self._go_on(error)
        else:
            self._settle(lambda: self._outcome(response))

    def _go_on(self, error: Exception) -> None:
        if isinstance(error, Lost | UnknownName) and not self._future.cancelled():
            _repeaters.submit(self._settle, lambda: self._resume(error))
        elif self._future.set_running_or_notify_cancel():
            self._future.set_exception(as_driver_error(error))

    def _resume(self, error: Lost | UnknownName) -> Outcome:
        if isinstance(error, Lost):
            return self.repeat(error)
        try:
            self._note_unknown(error)
        except Lost as loss:
            return self.repeat(loss)
        return self.execute()

    def _settle(self, work: Callable[[], Outcome]) -> None:
        """The future stays pending until the end, since only then can it be cancelled."""
        try:
            outputs, _ = work()
        except Exception as error:
            if self._future.set_running_or_notify_cancel():
                self._future.set_exception(as_driver_error(error))
        else:
            if self._future.set_running_or_notify_cancel():
                self._future.set_result(outputs)

    def _check(self) -> None:
        super()._check()
        if self._future.cancelled():
            raise DriverError(ErrorStatus.GENERAL_FAILURE, "the call was cancelled")

    def _rebind(self) -> None:
        """Preparing goes on past the deadline, or runs with short ones would never get a model."""
        if self._deadline == math.inf:
            return super()._rebind()
        left = min(self._deadline - time.monotonic(), _LONGEST_SECONDS)
        try:
            _repeaters.submit(super()._rebind).result(left)
        except TimeoutError:
            raise missed_deadline() from None

    def _exchange(self, request: pb.ExecuteRequest) -> pb.ExecuteResponse:
        return self._result(self._begin(request))

    def _begin(self, request: pb.ExecuteRequest) -> Any:
        connection = self._prepared.connection
        with connection.calling():
            call = connection.stub.Execute.future(request)
        self._calls[:] = [call]
        if self._future.cancelled():
            call.cancel()
        return call

    def _result(self, call: Any) -> pb.ExecuteResponse:
        with self._prepared.connection.calling():
            response: pb.ExecuteResponse = call.result()
        return response
