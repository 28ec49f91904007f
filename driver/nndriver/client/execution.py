"""The path of every run that holds no state: `execute` in all its forms, and bursts."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from nndriver.backend.context import cancelled
from nndriver.client.background import in_thread, settle
from nndriver.client.binding import Binding, BoundModel, explaining_old_services
from nndriver.client.recovery import MOST_EXTRA_UPLOADS, TRIES_FOR_HOME
from nndriver.client.transports.base import Arrays, Fields, Lost, Outcome, Transport, checked
from nndriver.client.transports.rpc import inline_request, outcome_of
from nndriver.engine.inputs import as_array, at_input, check_count
from nndriver.engine.outputs import ShortOutputError
from nndriver.errors import DriverError, UnknownName, detached, missed_deadline
from nndriver.interface import Inputs
from nndriver.model.types import Array
from nndriver.v1 import driver_pb2 as pb

_LONGEST_SECONDS = 2**32


def nanoseconds(seconds: float) -> int:
    return round(min(max(seconds, 0), _LONGEST_SECONDS) * 1e9)


def input_arrays(model: BoundModel, inputs: Inputs) -> Arrays:
    """Of the model's types. The service checks their shapes."""
    if type(inputs) is list and model.plain_types == [
        type(each) is np.ndarray and (each.dtype,) for each in inputs
    ]:
        return [*inputs]
    check_count(inputs, len(model.inputs))
    arrays: list[Array | None] = []
    try:
        for value, info in zip(inputs, model.inputs, strict=True):
            arrays.append(None if value is None else as_array(value, info.dtype))
    except DriverError as error:
        raise at_input(error, len(arrays), info.name) from None
    return arrays


def delivered(model: BoundModel, outcome: Outcome) -> Outcome:
    """Raises what the response reports, and warns of a fallback."""
    response, outputs = outcome
    if response.warnings:
        model.note_placement(response)
    if not (outputs or response.has_no_outputs):
        short = checked(response).output_shapes
        raise ShortOutputError([tuple(x.shape) for x in short], [x.is_sufficient for x in short])
    return outcome


class Execution:
    """One run. It can be sent again, and to any replica."""

    deadline = math.inf
    _is_interrupted = _must_upload = False
    _future: Future[list[Array]] | None = None

    def __init__(
        self,
        model: BoundModel,
        inputs: Inputs,
        options: Fields | None = None,
        burst: Callable[[], Transport] | None = None,
    ) -> None:
        """`burst` gives the transport to use when there is no slot."""
        self._model, self._options, self._burst = model, options, burst
        self._inputs = input_arrays(model, inputs)

    def run(self) -> Outcome:
        try:
            return self._attempt(self._model.current())
        except Lost as loss:
            return self._recover(loss)

    def start(self) -> Future[list[Array]]:
        """Like `run`, but it returns at once, and takes a thread only if it must be sent again."""
        future = Future[list[Array]]()
        in_flight: list[Future[Outcome]] = []

        def arrive(sent: Future[Outcome]) -> None:
            in_flight.clear()
            error = None if sent.cancelled() else sent.exception()
            if isinstance(error, Lost | UnknownName) and not future.cancelled():
                in_thread("nndriver-repeat", lambda: settle(future, lambda: resume(error)))
            else:
                settle(future, lambda: delivered(self._model, sent.result())[1])

        def resume(error: Lost | UnknownName) -> list[Array]:
            self._future = future
            if isinstance(error, Lost):
                return self._recover(error)[1]
            return self.run()[1]

        future.add_done_callback(
            lambda done: done.cancelled() and [x.cancel() for x in [*in_flight]]
        )
        sent = Future[Outcome]()
        try:
            binding = self._model.current()
            transport, fields = binding.session.transport(binding.name), self._fields(binding)
            sent = transport.start(fields, self._inputs, self._model.output_bytes)
        except DriverError as error:
            sent.set_exception(detached(error))
        in_flight.append(sent)
        sent.add_done_callback(arrive)
        return future

    def _attempt(self, binding: Binding) -> Outcome:
        """By the model's handle, or where that is unknown by its key, or else with the model."""
        model, session, misses = self._model, binding.session, 0
        while True:
            is_by_key, is_upload = session.is_spread, False
            try:
                fields = self._fields(binding)
                transport = session.transport(binding.name, self._burst)
                if is_by_key and (
                    self._must_upload or (not self._burst and model.uploads.is_due())
                ):
                    is_upload = True
                    return delivered(model, self._with_upload(transport, fields))
                return delivered(model, transport.execute(fields, self._inputs, model.output_bytes))
            except UnknownName:
                self._check()
                session.note_unknown()
                if is_upload:
                    raise
                if is_by_key and model.is_named:
                    if (misses := misses + 1) == TRIES_FOR_HOME:
                        raise
                    # A round robin may send one such call past that replica every time.
                    for _ in range(min(misses, MOST_EXTRA_UPLOADS)):
                        model.await_named(session, self._is_interrupted)
                    continue
                self._must_upload = is_by_key
                if is_by_key and not self._burst:  # A burst stays with one replica.
                    model.uploads.note_miss()

    def _fields(self, binding: Binding) -> Fields:
        is_spread = binding.session.is_spread
        if not (self._options or self._is_interrupted or is_spread or self.deadline < math.inf):
            return binding.fields
        fields = binding.fields | (self._options or {})
        if self.deadline < math.inf:
            fields["timeout_ns"] = nanoseconds(self.deadline - time.monotonic())
        if self._is_interrupted:
            fields["interrupted"] = True
        # The service heeds `interrupted` only with a key.
        if is_spread or (self._is_interrupted and not binding.is_cleared):
            fields["handle"] = binding.key
        return fields

    def _with_upload(self, transport: Transport, fields: Fields) -> Outcome:
        message, attachment = self._model.upload.message()
        upload = pb.Upload(model=message, half=self._model.upload.half)
        request = inline_request(fields | {"handle": "", "upload": upload}, self._inputs)
        with explaining_old_services(self._model.connection.address):
            return outcome_of(transport.call("Execute", request, attachment))

    def _recover(self, loss: Lost) -> Outcome:
        def attempt(interrupted: bool) -> Outcome:
            self._is_interrupted = interrupted
            return self._attempt(self._rebound())

        return self._model.connection.recover(loss, attempt, self._check, self.deadline)

    def _rebound(self) -> Binding:
        """Preparing goes on past the deadline, or runs with short ones would never get a model."""
        model, interrupted = self._model, self._is_interrupted
        if self.deadline == math.inf:
            return model.current(True, interrupted)
        bound = Future[Binding]()
        in_thread(
            "nndriver-prepare", lambda: settle(bound, lambda: model.current(True, interrupted))
        )
        try:
            return bound.result(min(self.deadline - time.monotonic(), _LONGEST_SECONDS))
        except TimeoutError:
            raise missed_deadline() from None

    def _check(self) -> None:
        self._model.check_usable()
        if self._future and self._future.cancelled():
            raise cancelled()
