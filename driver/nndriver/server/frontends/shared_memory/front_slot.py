"""The worker's end of a front's slot, which carries the runs of that front's clients."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from nndriver.engine.request import Request
from nndriver.errors import require
from nndriver.model.types import Array
from nndriver.server.calls.execution import Execution
from nndriver.server.calls.inference.execution import InferenceExecution
from nndriver.server.calls.inference.inputs import Views
from nndriver.server.calls.inference.refusals import (
    AlreadyExists,
    Forbidden,
    NotFound,
    Unimplemented,
)
from nndriver.server.calls.inference.service import InferenceService
from nndriver.server.calls.preparation import Caller
from nndriver.server.calls.service import DriverService, needs_loading
from nndriver.server.calls.sessions import Session
from nndriver.server.frontends.failures import failure_of
from nndriver.server.frontends.shared_memory.binding import Binding, ExecuteBinding, parse
from nndriver.server.frontends.shared_memory.notifier import Notifier
from nndriver.server.frontends.shared_memory.poller import SlotPoller
from nndriver.server.frontends.shared_memory.slot import ServedSlot
from nndriver.transport import wire
from nndriver.transport.memory import Pool, aligned, copy_target, regions
from nndriver.transport.slot import RELAY_SPIN_SECONDS, Kind
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.inference_pb2 import ModelInferRequest, ModelInferResponse
from nndriver.v1.local_pb2 import RelayedResult, RelayedRun

REFUSALS = {
    RelayedResult.REFUSAL_NOT_FOUND: NotFound,
    RelayedResult.REFUSAL_UNIMPLEMENTED: Unimplemented,
    RelayedResult.REFUSAL_ALREADY_EXISTS: AlreadyExists,
    RelayedResult.REFUSAL_FORBIDDEN: Forbidden,
}
_KEPT_SECONDS = 5
"""No release ends a binding by name or by key, so it expires. Or it would keep its model."""


class FrontSlot(ServedSlot):
    busy_awake_seconds, idle_awake_seconds = 0.1, RELAY_SPIN_SECONDS

    def __init__(
        self,
        service: DriverService,
        session: Session,
        link: socket.socket,
        descriptor: int,
        poller: SlotPoller,
        notifier: Notifier,
        inference: InferenceService,
        pool: Pool,
    ) -> None:
        super().__init__(service, session, link, descriptor, poller.awake)
        self._notifier, self._due = notifier, poller.due
        self.backoff = poller.fronts_backoff
        self._inference, self._memory = inference, pool.array
        self._pool = service.sessions.add(session, pool)
        self._expiry: asyncio.TimerHandle | None = None

    def close(self) -> None:
        if self.is_open:
            super().close()
            self._service.sessions.release(self._pool)
            if self._expiry:
                self._expiry.cancel()

    def _wake_client(self, will_poll: bool) -> None:
        if will_poll:
            self._due[self._notifier] = None
        else:
            self._notifier.notify()

    def _bind(self, message: bytes, kind: int) -> Binding | None:
        require(kind == Kind.RELAYED_RUN, "a front's slot takes only a RelayedRun")
        run = parse(RelayedRun, message)
        caller = Caller(run.client, is_local=run.is_local)
        inputs, end = regions(self._memory, run.input_sizes)
        if run.HasField("infer"):
            asked = parse(ModelInferRequest, run.infer)
            bind = partial(self._bind_inference, asked, inputs, end, caller)
        else:
            request = self._with_places(parse(pb.ExecuteRequest, run.execute), inputs)
            if not needs_loading(request):
                return _RelayedExecute(self._service.bind(request), request)
            bind = partial(self._bind_by_key, request, caller)
        self._start_on_loop(partial(self._bind_and_submit, bind))
        return None

    def _with_places(self, request: pb.ExecuteRequest, inputs: list[Array]) -> pb.ExecuteRequest:
        offset = 0
        for tensor, data in zip(request.inputs, inputs, strict=True):
            if wire.is_filled_by(tensor, data.size):
                tensor.place.pool, tensor.place.offset = self._pool, offset
            else:  # It is then read, or refused, exactly as it would be without a front.
                tensor.data = data.tobytes()
            offset += aligned(data.size)
        request.session = self._session.name
        request.output_place.pool, request.output_place.offset = self._pool, offset
        return request

    async def _bind_by_key(self, request: pb.ExecuteRequest, caller: Caller) -> Binding:
        return _RelayedExecute(await self._service.load_and_bind(request, caller), request)

    async def _bind_inference(
        self, request: ModelInferRequest, inputs: list[Array], end: int, caller: Caller
    ) -> Binding:
        execution = await self._inference.bind(request, [*map(len, inputs)], caller, is_shared=True)
        views = execution.inputs.views([each.data for each in inputs])
        return _RelayedInference(execution, views, self._memory, end)

    async def _bind_and_submit(self, bind: Callable[[], Awaitable[Binding]]) -> None:
        releases = self._releases
        try:
            binding = await bind()
            request = self._in_flight = self._request_of(binding)
        except Exception as cause:
            return self._answer(self._failure(cause))
        self._keep(binding, releases)
        if self._expiry:
            self._expiry.cancel()
        self._expiry = self._loop.call_later(_KEPT_SECONDS, self.forget)
        self._service.scheduler.submit(request)

    def _failure(self, cause: Exception) -> Message:
        matching = (code for code, kind in REFUSALS.items() if isinstance(cause, kind))
        refusal = next(matching, RelayedResult.REFUSAL_UNSPECIFIED)
        return RelayedResult(failure=failure_of(cause), refusal=refusal)


class _RelayedExecute(ExecuteBinding):
    def __init__(self, execution: Execution, message: pb.ExecuteRequest) -> None:
        super().__init__(execution, message)
        self.may_request_early = False
        # Inputs that are not in the pool were copied, and a repeat may have other bytes.
        self._is_in_place = all(each.HasField("place") or each.omitted for each in message.inputs)
        self._response: Message | None = None
        self._result = RelayedResult()

    @property
    def is_current(self) -> bool:
        return self._is_in_place

    def response(self, request: Request) -> Message:
        if (response := self._execution.response(request)) is not self._response:
            self._response = response
            self._result = RelayedResult(response=response.SerializeToString())
        return self._result


class _RelayedInference(Binding):
    def __init__(
        self, execution: InferenceExecution, inputs: Views, memory: Array, offset: int
    ) -> None:
        self._execution, self._inputs = execution, inputs
        self._memory, self._offset = memory, offset
        self._response, self._result = b"", RelayedResult()
        self._sizes: list[int] = []
        self._targets: list[Any] = []

    @property
    def is_current(self) -> bool:
        return self._execution.is_current

    def request(self) -> Request:
        return self._execution.request(self._inputs)

    def response(self, request: Request) -> Message:
        response, outputs = self._execution.response(request)
        sizes = [*map(len, outputs)]
        if response is not self._response or sizes != self._sizes:
            if self._offset + sum(map(aligned, sizes)) > self._memory.size:
                whole = ModelInferResponse(raw_output_contents=[x.tobytes() for x in outputs])
                whole.MergeFromString(response)
                return RelayedResult(response=whole.SerializeToString())
            self._targets = [*map(copy_target, regions(self._memory, sizes, self._offset)[0])]
            self._response, self._sizes = response, sizes
            self._result = RelayedResult(response=response, output_sizes=sizes)
        for position, target in enumerate(self._targets):
            target[:] = outputs[position]
        return self._result
