"""Translates a ModelInferRequest into the engine's request, and the result back."""

import time
from collections.abc import Callable, Hashable
from functools import partial

from nndriver import limits
from nndriver.backend.context import deadline_after
from nndriver.engine.request import Request
from nndriver.server.calls.inference.inputs import Inputs, Views
from nndriver.server.calls.inference.outputs import Answer, Outputs
from nndriver.server.calls.inference.sequences import OpenSequence
from nndriver.server.calls.inference.statistics import Statistics
from nndriver.server.models.named import Entry, NamedModel


class InferenceExecution:
    """A checked request. It can run again cheaply, with other bytes for its raw inputs."""

    def __init__(
        self,
        model: NamedModel,
        look_up: Callable[[], Entry | None],
        statistics: Statistics,
        inputs: Inputs,
        outputs: Outputs,
        *,
        client: Hashable,
        sequence: OpenSequence | None,
        timeout: float | None,
        is_shared: bool,
    ) -> None:
        """`look_up` gives what the request's name and version stand for at the time."""
        self._model, self._look_up, self._statistics = model, look_up, statistics
        self.inputs, self._outputs, self._sequence = inputs, outputs, sequence
        self._client, self._timeout = sequence.client if sequence else client, timeout
        self._regions, self._limits = inputs.regions + outputs.regions, limits.active
        self._shared = range(len(model.cached.executable.inputs)) if is_shared else ()
        if is_shared:
            self._message_bytes = inputs.size if inputs.copied else 0
        else:
            self._message_bytes = 2 * inputs.size  # Parsed, and as arrays.

    @property
    def is_current(self) -> bool:
        """False once the same message would have to be bound again."""
        entry = self._look_up()
        if self._sequence or entry is None or entry.model is not self._model:
            return False
        if self._limits is not limits.active:
            return False
        return not self._regions or all(each.is_registered for each in self._regions)

    def request(self, views: Views) -> Request:
        """For one run, on what `inputs.views` gave. Any thread may call it."""
        inputs = self.inputs
        request = Request(self._model.cached, views, None, self._client)
        request.shared_inputs, request.message_bytes = self._shared, self._message_bytes
        request.model_name = self._model.name
        if inputs.copied:
            request.read_inputs = partial(inputs.read, views)
        if inputs.is_split:
            request.rows = inputs.batch_size
        if self._sequence:
            request.state = request.sequence = self._sequence.state
        if self._timeout:
            request.deadline = deadline_after(self._timeout)
        return request

    def response(self, request: Request) -> Answer:
        """Delivers the outputs of a request that is done, or raises its error.

        While the outputs keep their shapes the message is the same object.
        """
        done_ns = time.perf_counter_ns()
        if self._sequence:
            self._sequence.last_use = time.monotonic()
        try:
            answer = self._outputs.deliver(request.result())
        except Exception:
            self._statistics.add_failure(request)
            raise
        self._statistics.add_success(request, self.inputs.batch_size, done_ns)
        return answer
