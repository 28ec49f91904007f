"""A prepared model behind a socket, and its bursts. Each call only makes an `Execution`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

import numpy as np

from nndriver.backend.context import checked_loop_timeout, deadline_after
from nndriver.client.binding import BoundModel
from nndriver.client.execution import Execution, nanoseconds
from nndriver.client.hal_calls import RemoteExecution, run_fenced, run_request
from nndriver.client.hal_requests import DEFAULT_OPTIONS, UNLIMITED, Options, Request, Result
from nndriver.client.stream import RemoteStream
from nndriver.client.transports.rpc import GrpcBurst
from nndriver.engine.outputs import check_byte_counts
from nndriver.errors import DriverError, invalid
from nndriver.forking import new_lock
from nndriver.interface import (
    Burst,
    Inputs,
    PreparedModel,
    StepResult,
    Stream,
    Timing,
    check_steps,
    map_steps,
)
from nndriver.model.types import Array
from nndriver.transport import wire


@lru_cache
def _keep_freed_memory(size: int) -> None:
    """glibc keeps as much free memory as the largest block that it has freed, up to 32 MiB.

    Many small results would otherwise go back to the kernel and be faulted in again each round.
    """
    np.empty(min(2 * size, 31 * 2**20), np.uint8)


class RemotePreparedModel(PreparedModel):
    def __init__(self, model: BoundModel, variables: tuple[str, ...] | None = None) -> None:
        """`variables` are the names of the model's, if they are known."""
        self.model, self._variables = model, variables
        self.inputs, self.outputs = model.inputs, model.outputs

    @property
    def placement(self) -> list[str]:
        return self.model.placement

    def execute(self, inputs: Inputs, *, output_sizes: Sequence[int] | None = None) -> list[Array]:
        if output_sizes is None:
            return Execution(self.model, inputs).run()[1]
        check_byte_counts(output_sizes, len(self.outputs))
        return Execution(self.model, inputs, {"output_sizes": [*output_sizes]}).run()[1]

    def execute_timed(self, inputs: Inputs, *, kernels: bool = False) -> tuple[list[Array], Timing]:
        options = {"measure_timing": True, "measure_kernels": bool(kernels)}
        response, outputs = Execution(self.model, inputs, options).run()
        return outputs, wire.decode_timing(response.timing)

    def execute_async(
        self, inputs: Inputs, *, timeout: float | None = None, loop_timeout: float | None = None
    ) -> Future[list[Array]]:
        deadline, loop_timeout = deadline_after(timeout), checked_loop_timeout(loop_timeout)
        options = None if loop_timeout is None else {"loop_timeout_ns": nanoseconds(loop_timeout)}
        try:
            execution = Execution(self.model, inputs, options)
        except DriverError as error:  # As in process, it is the future that fails.
            failed = Future[list[Array]]()
            failed.set_exception(error)
            return failed
        execution.deadline = deadline
        return execution.start()

    def burst(self) -> "RemoteBurst":
        self.model.check_usable()
        return RemoteBurst(self.model)

    def stream(self, sharing: Stream | None = None) -> Stream:
        return RemoteStream(self.model, self._variables, sharing)

    def execute_steps(self, steps: Mapping[Stream, Inputs]) -> dict[Stream, StepResult]:
        check_steps(steps, lambda each: isinstance(each, RemoteStream) and each.model is self.model)
        _keep_freed_memory(len(steps) * self.model.output_bytes)
        sent = map_steps(steps, lambda stream, inputs: stream.send(inputs))
        pending = {stream: each for stream, each in sent.items() if callable(each)}
        return sent | map_steps(pending, lambda _, receive: receive())

    def release(self) -> None:
        self.model.release()

    def execute_request(self, request: Request, options: Options = DEFAULT_OPTIONS) -> Result:
        return run_request(self.model, request, options)

    def execute_fenced(
        self,
        request: Request,
        wait_for: Sequence[Future[Any]] = (),
        options: Options = DEFAULT_OPTIONS,
        duration_ns: int = UNLIMITED,
    ) -> Future[Result]:
        """A fence is any future: a result fires it, and an exception fails it."""
        return run_fenced(self.model, request, wait_for, options, duration_ns)

    def reusable(self, request: Request, options: Options = DEFAULT_OPTIONS) -> RemoteExecution:
        return RemoteExecution(self.model, request, options)


class RemoteBurst(Burst):
    """Through shared memory it is `execute`. Over gRPC it keeps one stream open for its runs."""

    def __init__(self, model: BoundModel) -> None:
        self._model: BoundModel | None = model
        self._lock = new_lock()
        self._stream: GrpcBurst | None = None

    def execute(self, inputs: Inputs) -> list[Array]:
        return Execution(self._model or self._open_model(), inputs, None, self._open_stream).run()[
            1
        ]

    def execute_request(self, request: Request, options: Options = DEFAULT_OPTIONS) -> Result:
        return run_request(self._open_model(), request, options, self._open_stream)

    def close(self) -> None:
        self._model, stream, self._stream = None, self._stream, None
        if stream:
            stream.close()

    def _open_model(self) -> BoundModel:
        model = self._model
        if model is None:
            raise invalid("the burst has been closed")
        return model

    def _open_stream(self) -> GrpcBurst:
        with self._lock:
            channel, stream = self._open_model().connection.grpc, self._stream
            if stream is None or stream.channel is not channel or not stream.is_open:
                stream = self._stream = GrpcBurst(channel)
            return stream
