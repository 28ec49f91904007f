"""Translates an ExecuteRequest into the engine's request, and the result back."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from nndriver.backend.context import checked_loop_timeout, deadline_after
from nndriver.compiler.context import Stopwatch
from nndriver.engine.outputs import ShortOutputError
from nndriver.engine.request import Request
from nndriver.engine.state import StreamState
from nndriver.errors import located
from nndriver.interface import Preference, Priority
from nndriver.model.types import Array, Shape
from nndriver.server.calls.sessions import Sessions
from nndriver.server.models.cache import CachedModel
from nndriver.transport import wire
from nndriver.transport.memory import Pool, aligned, copy_target
from nndriver.v1 import driver_pb2 as pb


@dataclass(frozen=True)
class ClientModel:
    """What a model's handle names: a shared model, with one client's settings."""

    model: CachedModel
    client: Hashable
    priority: Priority = Priority.MEDIUM
    preference: Preference = Preference.FAST_SINGLE_ANSWER
    name: str = ""
    """If it was opened by its name. For metrics."""


class Execution(ABC):
    """An ExecuteRequest whose names have been looked up, so that it can run again cheaply."""

    def __init__(self, owner: ClientModel, message: pb.ExecuteRequest) -> None:
        self.owner = owner
        has_loop_timeout = message.HasField("loop_timeout_ns")
        self._loop_timeout = checked_loop_timeout(
            message.loop_timeout_ns / 1e9 if has_loop_timeout else None
        )
        self._times_kernels = message.measure_kernels
        self._is_timed = message.measure_timing or message.measure_kernels

    @abstractmethod
    def request(self, timeout: float | None, contents: Sequence[bytes]) -> Request:
        """For one run. `contents` are those of a request in the HAL's form."""

    @abstractmethod
    def response(self, request: Request) -> pb.ExecuteResponse:
        """Delivers the outputs of a request that is done, or raises its error."""

    def _new_request(self, inputs: object, timeout: float | None) -> Request:
        owner = self.owner
        request = Request(owner.model, inputs, None, owner.client, owner.priority)
        request.loop_timeout, request.model_name = self._loop_timeout, owner.name
        if timeout is not None:
            request.deadline = deadline_after(timeout)
        if self._is_timed:
            request.stopwatch = Stopwatch(self._times_kernels)
        return request

    def _annotated(self, response: pb.ExecuteResponse, request: Request) -> pb.ExecuteResponse:
        if request.timing and all(each.is_sufficient for each in response.output_shapes):
            response.timing.CopyFrom(wire.encode_timing(request.timing))
        if (executable := request.model.executable).warnings:
            response.placement.extend(executable.placement)
            response.warnings.extend(executable.warnings)
        return response


def _may_overlap(outputs: Sequence[Array], inputs: Sequence[Array | None]) -> bool:
    return any(np.may_share_memory(x, y) for x in inputs if x is not None for y in outputs)


def timeout_of(message: pb.ExecuteRequest | pb.PrepareRequest) -> float | None:
    return message.timeout_ns / 1e9 if message.HasField("timeout_ns") else None


def read_inputs(sessions: Sessions, message: pb.ExecuteRequest) -> list[Array | None]:
    """Views of the message, or of the client's shared memory."""
    inputs: list[Array | None] = []
    for position, tensor in enumerate(message.inputs):
        with located(f"input {position}"):
            if tensor.omitted:
                inputs.append(None)
            elif tensor.HasField("place"):
                pool = sessions.named(message.session).find(tensor.place.pool, Pool)
                inputs.append(wire.view_placed_tensor(tensor, pool.array))
            else:
                inputs.append(wire.decode_tensor(tensor))
    return inputs


class TensorExecution(Execution):
    """The plain form, whose inputs are a list of tensors."""

    def __init__(self, sessions: Sessions, owner: ClientModel, message: pb.ExecuteRequest) -> None:
        super().__init__(owner, message)
        self._inputs = read_inputs(sessions, message)
        self._shared = [at for at, each in enumerate(message.inputs) if each.HasField("place")]
        inline = (
            x for at, x in enumerate(self._inputs) if x is not None and at not in self._shared
        )
        self._message_bytes = 2 * sum(each.nbytes for each in inline)  # Parsed, and as arrays.
        self._state = sessions.find(message.stream, StreamState) if message.stream else None
        self._output_sizes = list(message.output_sizes) or None
        self._place, self._pool = message.output_place, None
        if message.HasField("output_place"):
            self._pool = sessions.named(message.session).find(self._place.pool, Pool)
        self._repeatable: pb.ExecuteResponse | None = None
        """The last response, if all its outputs lie in the pool."""
        self._shapes: list[Shape] = []
        self._views: list[Array] = []
        self._targets: list[Array | memoryview] = []
        """Their bytes."""
        self._places: list[Array] = []
        """The views, if a run may write them while its inputs are still needed."""

    def request(self, timeout: float | None, contents: Sequence[bytes]) -> Request:
        request = self._new_request(self._inputs, timeout)
        request.shared_inputs, request.message_bytes = self._shared, self._message_bytes
        request.output_sizes = self._output_sizes
        request.state = request.sequence = self._state
        request.output_places = self._places
        return request

    def response(self, request: Request) -> pb.ExecuteResponse:
        """While the outputs keep their shapes and places, it is the very same object."""
        if isinstance(short := request.error, ShortOutputError):
            response = pb.ExecuteResponse()
            for shape, fitted in zip(short.shapes, short.sufficient, strict=True):
                response.output_shapes.add(shape=shape, is_sufficient=fitted)
            return self._annotated(response, request)
        outputs = request.result()
        if self._repeatable is not None and self._shapes == [each.shape for each in outputs]:
            for position, view in enumerate(self._views):
                if (output := outputs[position]) is not view:
                    self._targets[position][:] = output.ravel().view(np.uint8)
            return self._repeatable
        return self._annotated(self._deliver(outputs), request)

    def _deliver(self, outputs: list[Array]) -> pb.ExecuteResponse:
        response = pb.ExecuteResponse(has_no_outputs=not outputs)
        pool, self._repeatable, self._places = self._pool, None, []
        offset = aligned(self._place.offset)
        views: list[Array] = []
        inline: list[tuple[pb.Tensor, Array]] = []
        for output in outputs:
            if pool and offset + output.nbytes <= len(pool) and not output.dtype.hasobject:
                views.append(np.ndarray(output.shape, output.dtype, pool.array, offset))
                views[-1][...] = output
                wire.fill_placed_tensor(response.outputs.add(), output, self._place.pool, offset)
                offset += aligned(output.nbytes)
            else:
                inline.append((response.outputs.add(), output))
        wire.check_fits_message([output for _, output in inline])
        for message, output in inline:
            wire.fill_tensor(message, output)
        if not inline and not self._is_timed:
            self._repeatable, self._views = response, views
            self._targets = [copy_target(each.ravel().view(np.uint8)) for each in views]
            self._shapes = [each.shape for each in outputs]
            if self._state and not _may_overlap(views, self._inputs):
                self._places = views
        return response
