"""Runs an ExecuteRequest, whichever way it came: in a call, a fenced call or a burst."""

import time
from functools import partial

from nndriver.backend.context import Terms
from nndriver.errors import invalid
from nndriver.server.callers import Caller
from nndriver.server.calls.pooled_execution import PooledExecution
from nndriver.server.calls.preparation import Models
from nndriver.server.calls.tensor_execution import TensorExecution
from nndriver.server.monitoring import metrics
from nndriver.v1 import driver_pb2 as pb


class Call:
    """Making one checks the request."""

    def __init__(self, models: Models, request: pb.ExecuteRequest, caller: Caller) -> None:
        sessions = models.sessions
        self.execution: PooledExecution | TensorExecution
        loop_timeout = (
            request.loop_timeout_ns / 1e9 if request.HasField("loop_timeout_ns") else None
        )
        if request.execution:
            self.execution = sessions.find(request.execution, PooledExecution)
            loop_timeout = self.execution.loop_timeout
        elif request.HasField("request"):
            self.execution = PooledExecution(sessions, models.of(request, caller), request)
        else:
            self.execution = TensorExecution(sessions, models.of(request, caller), request)
        model = self.execution.model
        self._contents = request.contents
        self._timeout = request.timeout_ns / 1e9 if request.HasField("timeout_ns") else None
        self.terms = Terms(
            model.client,
            model.prepared.priority,
            is_wanted=caller.is_wanted,
            guard=model.shared.guard,
        )
        self.terms.limit(self._timeout, loop_timeout)

    def run(self) -> pb.ExecuteResponse:
        """Each run has the whole timeout."""
        if self._timeout is not None:
            self.terms.deadline = time.monotonic() + self._timeout
        if metrics.is_on:  # A burst cannot spare even the wrapping.
            return metrics.timed("", partial(self.execution.run, self.terms, self._contents))
        return self.execution.run(self.terms, self._contents)

    def launch_fenced(self) -> None:
        if not isinstance(self.execution, PooledExecution):
            raise invalid("a fenced run needs a request in the HAL's form")
        self.execution.check_fenced()
        self.abandon = self.execution.clear_outputs
        """For a fenced run that never starts, which counts as one that failed."""
        self._launch_ns = time.perf_counter_ns()

    def run_fenced(self, start: pb.FencedStart) -> pb.ExecuteResponse:
        waited_ns = time.perf_counter_ns() - self._launch_ns
        self.terms.limit(start.duration_ns / 1e9 if start.HasField("duration_ns") else None)
        response = metrics.timed("", partial(self.execution.run, self.terms, start.contents))
        if response.HasField("timing"):
            response.fenced_timing.CopyFrom(response.timing)
            response.timing.driver_ns += waited_ns
        return response
