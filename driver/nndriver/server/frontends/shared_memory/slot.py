"""Answers the messages of one burst in shared memory, where an empty one repeats the last."""

import math
from collections.abc import Callable
from contextlib import suppress

from google.protobuf.message import DecodeError

from nndriver.errors import DriverError, invalid
from nndriver.model.types import Array
from nndriver.server.batching.batcher import OVERLAP
from nndriver.server.batching.riders import Rider
from nndriver.server.callers import Caller
from nndriver.server.calls.execution import Call
from nndriver.server.calls.preparation import Models
from nndriver.server.calls.tensor_execution import TensorExecution
from nndriver.server.frontends.failures import failure_of
from nndriver.transport.channel import Channel
from nndriver.v1 import driver_pb2 as pb


class BurstCalls:
    def __init__(
        self, models: Models, caller: Caller, channel: Channel, is_open: Callable[[], bool]
    ) -> None:
        self._models, self._caller = models, caller
        self._channel, self._is_open = channel, is_open
        self._message = b""
        self._call: Call | None = None
        self._response: pb.ExecuteResponse | None = None
        self._crowd: list[None] = []
        """All who want the model of the last call, if it can be batched."""

    def serve(self) -> None:
        channel, is_open = self._channel, self._is_open
        while is_open():
            message = channel.take()
            if message or len(self._crowd) < OVERLAP or not self._join_batches():
                channel.post(self._answer(message))

    def _join_batches(self) -> bool:
        """Whether the request has been answered, with all that followed it closely."""
        call = self._call
        if call and isinstance(execution := call.execution, TensorExecution):
            is_steady = execution.standing_response is self._response
            if execution.batcher and is_steady and call.terms.deadline == math.inf:
                regular = _Regular(self._channel, execution, self._is_open)
                rider = Rider(call.terms, execution.inputs, execution.compute, regular)
                with suppress(DriverError):  # `_answer` meets it again, and reports it.
                    return execution.batcher.serve(rider)
        return False

    def _answer(self, message: bytes) -> bytes:
        try:
            call = self._call
            if message or call is None:
                self._call, self._message, self._crowd = None, message or self._message, []
                request = pb.ExecuteRequest.FromString(self._message)
                call = Call(self._models, request, self._caller)
                if request.inputs:  # The HAL's form must notice a buffer that has been released.
                    self._call = call
                    if batcher := call.execution.model.shared.batcher:
                        self._crowd = batcher.present
            response = call.run()
        except DecodeError:
            response = pb.ExecuteResponse(failure=failure_of(invalid("it is no ExecuteRequest")))
        except Exception as cause:
            response = pb.ExecuteResponse(failure=failure_of(cause))
        if response is self._response:
            return b""
        self._response = response
        return response.SerializeToString()


class _Regular:
    def __init__(
        self, channel: Channel, execution: TensorExecution, is_open: Callable[[], bool]
    ) -> None:
        self._channel, self._execution, self._is_open = channel, execution, is_open

    def answer(self, outputs: list[Array]) -> bool:
        if not self._execution.refill(outputs):
            return False
        with suppress(OSError):  # The client has gone, which the burst's own thread will notice.
            self._channel.post(b"")
        return True

    def asks_again(self) -> bool | None:
        return self._channel.take_repeat() if self._is_open() else None
