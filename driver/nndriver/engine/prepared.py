"""The public interface in this process. Each call only turns its arguments into a request."""

import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from nndriver.backend.context import checked_loop_timeout, deadline_after
from nndriver.compiler.context import Stopwatch
from nndriver.engine.model import LoadedModel
from nndriver.engine.request import Request
from nndriver.engine.scheduler import Scheduler
from nndriver.engine.state import StreamState
from nndriver.errors import DriverError, invalid
from nndriver.interface import (
    Burst,
    Inputs,
    PreparedModel,
    Priority,
    StepResult,
    Stream,
    Timing,
    check_steps,
    map_steps,
)
from nndriver.model.types import Array


def _released() -> DriverError:
    return invalid("the prepared model has been released")


class LocalPreparedModel(PreparedModel):
    def __init__(self, model: LoadedModel, scheduler: Scheduler, priority: Priority) -> None:
        self._model: LoadedModel | None = model
        self._scheduler, self._priority = scheduler, priority
        self.inputs, self.outputs = model.executable.inputs, model.executable.outputs
        self._placement = model.executable.placement

    @property
    def placement(self) -> list[str]:
        return self._model.executable.placement if self._model else self._placement

    def execute(self, inputs: Inputs, *, output_sizes: Sequence[int] | None = None) -> list[Array]:
        request = self.request(inputs)
        request.output_sizes = output_sizes
        return self._scheduler.run(request)

    def execute_timed(self, inputs: Inputs, *, kernels: bool = False) -> tuple[list[Array], Timing]:
        request = self.request(inputs)
        request.stopwatch = Stopwatch(kernels)
        outputs = self._scheduler.run(request)
        assert request.timing is not None
        return outputs, request.timing

    def execute_async(
        self, inputs: Inputs, *, timeout: float | None = None, loop_timeout: float | None = None
    ) -> Future[list[Array]]:
        deadline, loop_timeout = deadline_after(timeout), checked_loop_timeout(loop_timeout)
        future = Future[list[Array]]()
        try:
            request = self.request([*inputs] if isinstance(inputs, list) else inputs)
        except DriverError as error:
            future.set_exception(error)
            return future
        request.deadline, request.loop_timeout = deadline, loop_timeout
        _submit_for(future, request, self._scheduler)
        return future

    def burst(self) -> Burst:
        self.request([])
        return LocalBurst(self)

    def stream(self, sharing: Stream | None = None) -> Stream:
        if sharing is not None and not isinstance(sharing, LocalStream):
            raise invalid("streams can share variables only within one device")
        state = StreamState() if sharing is None else sharing.open_state()
        return LocalStream(self, self._scheduler, state)

    def execute_steps(self, steps: Mapping[Stream, Inputs]) -> dict[Stream, StepResult]:
        check_steps(steps, lambda each: isinstance(each, LocalStream) and each.prepared is self)
        made = map_steps(steps, lambda stream, inputs: stream.request(inputs))
        requests = {stream: each for stream, each in made.items() if isinstance(each, Request)}
        self._scheduler.run_together([*requests.values()])
        return made | {stream: each.error or each.outputs for stream, each in requests.items()}

    def release(self) -> None:
        self._placement, model, self._model = self.placement, self._model, None
        self._scheduler.withdraw(lambda request: request.model is model, _released)

    def request(self, inputs: Inputs) -> Request:
        model = self._model
        if model is None:
            raise _released()
        return Request(model, inputs, None, None, self._priority)


def _submit_for(future: Future[list[Array]], request: Request, scheduler: Scheduler) -> None:
    """The future stays pending until the end, since only a pending one can be cancelled."""

    def done(request: Request) -> None:
        scheduler.end_turn(request)  # The future's callbacks are the user's, and may take long.
        if not future.set_running_or_notify_cancel():
            return
        if request.error:
            future.set_exception(request.error)
        else:
            future.set_result(request.outputs)

    def cancel(future: Future[list[Array]]) -> None:
        if future.cancelled() and (pending := if_pending()):
            scheduler.cancel(pending)

    if_pending = weakref.ref(request)  # Or a future that is kept would keep the model.
    request.done = done
    future.add_done_callback(cancel)
    scheduler.submit(request)


class LocalStream(Stream):
    def __init__(
        self, prepared: LocalPreparedModel, scheduler: Scheduler, state: StreamState
    ) -> None:
        self.prepared, self._scheduler = prepared, scheduler
        self._state: StreamState | None = state

    def execute(self, inputs: Inputs) -> list[Array]:
        return self._scheduler.run(self.request(inputs))

    def request(self, inputs: Inputs) -> Request:
        state, request = self.open_state(), self.prepared.request(inputs)
        if request.model.executable.is_stateful:
            request.state = request.sequence = state
        return request

    def reset(self, *, keep_resources: bool = False) -> None:
        self.open_state().reset(keep_resources)

    def close(self) -> None:
        self._state = None

    def open_state(self) -> StreamState:
        if self._state is None:
            raise invalid("the stream has been closed")
        return self._state


class LocalBurst(Burst):
    """In process there is no call to save, so this is `execute`."""

    def __init__(self, prepared: LocalPreparedModel) -> None:
        self._prepared: LocalPreparedModel | None = prepared

    def execute(self, inputs: Inputs) -> list[Array]:
        prepared = self._prepared
        if prepared is None:
            raise invalid("the burst has been closed")
        return prepared.execute(inputs)

    def close(self) -> None:
        self._prepared = None
