"""Runs an ExecuteRequest, whichever way it came: in a call, a fenced call or a burst."""

import time
from functools import partial

from google.protobuf.message import DecodeError

from nndriver.errors import invalid
from nndriver.runtime.terms import Terms
from nndriver.service import metrics
from nndriver.service.callers import Caller
from nndriver.service.failures import failure_of
from nndriver.service.models import Models
from nndriver.service.pooled_execution import PooledExecution
from nndriver.service.tensor_execution import TensorExecution
from nndriver.v1 import driver_pb2 as pb


class Call:
    """Making one checks the request."""

    def __init__(self, models: Models, request: pb.ExecuteRequest, caller: Caller) -> None:
        sessions = models.sessions
        self._execution: PooledExecution | TensorExecution
        loop_timeout = (
            request.loop_timeout_ns / 1e9 if request.HasField("loop_timeout_ns") else None
        )
        if request.execution:
            self._execution = sessions.find(request.execution, PooledExecution)
            loop_timeout = self._execution.loop_timeout
        elif request.HasField("request"):
            self._execution = PooledExecution(sessions, models.of(request, caller), request)
        else:
            self._execution = TensorExecution(sessions, models.of(request, caller), request)
        model = self._execution.model
        self._contents = request.contents
        self._timeout = request.timeout_ns / 1e9 if request.HasField("timeout_ns") else None
        self._terms = Terms(
            model.client,
            model.prepared.priority,
            is_wanted=caller.is_wanted,
            guard=model.shared.guard,
        )
        self._terms.limit(self._timeout, loop_timeout)

    def run(self) -> pb.ExecuteResponse:
        """Each run has the whole timeout."""
        if self._timeout is not None:
            self._terms.deadline = time.monotonic() + self._timeout
        if metrics.is_on:
            return metrics.timed("", partial(self._execution.run, self._terms, self._contents))
        return self._execution.run(self._terms, self._contents)

    def launch_fenced(self) -> None:
        if not isinstance(self._execution, PooledExecution):
            raise invalid("a fenced run needs a request in the HAL's form")
        self._execution.check_fenced()
        self.abandon = self._execution.clear_outputs
        """For a fenced run that never starts, which counts as one that failed."""
        self._launch_ns = time.perf_counter_ns()

    def run_fenced(self, start: pb.FencedStart) -> pb.ExecuteResponse:
        waited_ns = time.perf_counter_ns() - self._launch_ns
        self._terms.limit(start.duration_ns / 1e9 if start.HasField("duration_ns") else None)
        response = metrics.timed("", partial(self._execution.run, self._terms, start.contents))
        if response.HasField("timing"):
            response.fenced_timing.CopyFrom(response.timing)
            response.timing.driver_ns += waited_ns
        return response


class BurstCalls:
    """Answers the messages of one burst in shared memory, where an empty one repeats the last."""

    def __init__(self, models: Models, caller: Caller) -> None:
        self._models, self._caller = models, caller
        self._message = b""
        self._call: Call | None = None
        self._response: pb.ExecuteResponse | None = None

    def answer(self, message: bytes) -> bytes:
        try:
            call = self._call
            if message or call is None:
                self._call, self._message = None, message or self._message
                request = pb.ExecuteRequest.FromString(self._message)
                call = Call(self._models, request, self._caller)
                if request.inputs:  # The HAL's form must notice a buffer that has been released.
                    self._call = call
            response = call.run()
        except DecodeError:
            response = pb.ExecuteResponse(failure=failure_of(invalid("it is no ExecuteRequest")))
        except Exception as cause:
            response = pb.ExecuteResponse(failure=failure_of(cause))
        if response is self._response:
            return b""
        self._response = response
        return response.SerializeToString()
