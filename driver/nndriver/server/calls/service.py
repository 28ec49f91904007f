"""The calls of `driver.proto`. gRPC and shared memory both hand their messages to these."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from nndriver.engine.buffers import Buffer, Role, cleared_on_failure
from nndriver.engine.device import LocalDevice
from nndriver.engine.inputs import checked_inputs
from nndriver.engine.state import StreamState
from nndriver.errors import invalid, require
from nndriver.server.calls.awaiting import completed, free_in_background
from nndriver.server.calls.execution import (
    ClientModel,
    Execution,
    TensorExecution,
    read_inputs,
    timeout_of,
)
from nndriver.server.calls.hal_execution import HalExecution
from nndriver.server.calls.preparation import Caller, FindNamed, Preparation
from nndriver.server.calls.sessions import Sessions
from nndriver.server.models.cache import ModelCache
from nndriver.server.monitoring import metrics
from nndriver.transport import wire
from nndriver.transport.uploads import KEY_PREFIX
from nndriver.v1 import driver_pb2 as pb

UNARY_METHODS = {
    method.name: GetMessageClass(method.input_type)
    for method in pb.DESCRIPTOR.services_by_name["Driver"].methods
    if not (method.client_streaming or method.server_streaming)
}
"""The type of each one's request. `DriverService` has a method of each name."""


class DriverService:
    """Its coroutines run on the event loop, and leave all slow work to other threads."""

    def __init__(
        self,
        device: LocalDevice,
        models: ModelCache,
        find_named: FindNamed,
        unsupported: frozenset[int] = frozenset(),
    ) -> None:
        self.scheduler, self.sessions, self.models = device.scheduler, Sessions(), models
        self._device, self._find_named, self._unsupported = device, find_named, unsupported
        self.local_socket = self.local_secret = ""
        self.other_methods: dict[str, tuple[type[Message], Callable[..., Awaitable[Message]]]] = {}
        """Those that only a `Call` can name: the type of each one's request, and its coroutine."""

    async def call(self, call: pb.Call, caller: Caller) -> pb.Reply:
        """One that names its method itself."""
        if call.method in UNARY_METHODS:
            kind, answer = UNARY_METHODS[call.method], getattr(self, call.method)
        elif call.method in self.other_methods:
            kind, answer = self.other_methods[call.method]
        else:
            raise invalid(f"a Call can be {', '.join(UNARY_METHODS)}, and not {call.method[:40]!r}")
        try:
            request = kind.FromString(call.request)
        except DecodeError:
            raise invalid(f"it is no request for {call.method}") from None
        response = await answer(request, caller)
        return pb.Reply(response=response.SerializeToString())

    async def Execute(self, message: pb.ExecuteRequest, caller: Caller) -> pb.ExecuteResponse:
        execution = await self.load_and_bind(message, caller)
        return await self.run(execution, timeout_of(message), message.contents)

    async def run(
        self, execution: Execution, timeout: float | None, contents: Sequence[bytes]
    ) -> pb.ExecuteResponse:
        with metrics.counting_refusals():
            request = execution.request(timeout, contents)
        return await completed(self.scheduler, request, execution.response)

    def bind(self, message: pb.ExecuteRequest, owner: ClientModel | None = None) -> Execution:
        """Looks up what the message names. Any thread may call it."""
        with metrics.counting_refusals():
            if message.execution:
                return self.sessions.find(message.execution, HalExecution)
            owner = owner or self.sessions.find(message.handle, ClientModel)
            form = HalExecution if message.HasField("request") else TensorExecution
            return form(self.sessions, owner, message)

    async def load_and_bind(self, message: pb.ExecuteRequest, caller: Caller) -> Execution:
        """As `bind`, but a model may also be named by its key, or sent along."""
        if not needs_loading(message):
            return self.bind(message)
        models, client = self.models, caller.client
        with metrics.counting_refusals():
            if message.HasField("upload"):
                sent = message.upload
                upload = await caller.upload(sent.model, sent.half)
                candidate = await models.validate(upload, client, message.interrupted)
            else:
                candidate = await models.recall(message.handle, client, message.interrupted)
            if candidate.cached is None and not message.HasField("request"):
                # Admission would refuse wrong inputs too, but only once the model is compiled.
                operands = [candidate.model.main.operands[i] for i in candidate.model.inputs]
                checked_inputs(operands, read_inputs(self.sessions, message))
            models.keep_a_while(model := await models.compile(candidate, client))
        return self.bind(message, ClientModel(model, client))

    async def GetCapabilities(
        self, request: pb.GetCapabilitiesRequest, caller: Caller
    ) -> pb.GetCapabilitiesResponse:
        response = wire.encode_capabilities(self._device.get_capabilities())
        response.local_socket, response.local_secret = self.local_socket, self.local_secret
        return response

    async def GetSupportedOperations(
        self, request: pb.GetSupportedOperationsRequest, caller: Caller
    ) -> pb.GetSupportedOperationsResponse:
        upload = await caller.upload(request.model)
        answers = await self.models.explain_support(upload, caller.client, request.interrupted)
        for position in self._unsupported.intersection(range(len(answers))):
            if backend := (answer := answers[position]).backend:
                refusal = {backend: "the service was told to report it as unsupported"}
                answers[position] = replace(
                    answer, backend=None, refusals=answer.refusals | refusal
                )
        return pb.GetSupportedOperationsResponse(operations=map(wire.encode_support, answers))

    def preparation(self, request: pb.PrepareRequest, caller: Caller) -> Preparation:
        return Preparation(self.sessions, self.models, self._find_named, request, caller)

    async def Prepare(self, request: pb.PrepareRequest, caller: Caller) -> pb.PrepareResponse:
        preparation = self.preparation(request, caller)
        await preparation.validate()
        return await preparation.compile()

    async def CreateExecution(
        self, request: pb.ExecuteRequest, caller: Caller
    ) -> pb.CreateExecutionResponse:
        owner = self.sessions.find(request.handle, ClientModel)
        execution = HalExecution(self.sessions, owner, request)
        execution.is_kept = True
        handle = self.sessions.add(self.sessions.named(request.session), execution)
        return pb.CreateExecutionResponse(handle=handle)

    async def Allocate(self, request: pb.AllocateRequest, caller: Caller) -> pb.AllocateResponse:
        session, roles = self.sessions.named(request.session), []
        for is_input, given in ((True, request.input_roles), (False, request.output_roles)):
            for each in given:
                require(0 < each.probability <= 1, "a probability must be above 0, at most 1")
                executable = session.find(each.model, ClientModel).model.executable
                roles.append(Role(each.model, executable, is_input, each.index))
        buffer = await asyncio.to_thread(Buffer, request.dimensions, roles, session.client)
        return pb.AllocateResponse(handle=self.sessions.add(session, buffer), token=buffer.token)

    async def WriteBuffer(
        self, request: pb.WriteBufferRequest, caller: Caller
    ) -> pb.WriteBufferResponse:
        buffer = self.sessions.find(request.handle, Buffer)
        with cleared_on_failure([buffer]):
            await asyncio.to_thread(buffer.copy_from, request.data, request.dimensions)
        return pb.WriteBufferResponse()

    async def ReadBuffer(
        self, request: pb.ReadBufferRequest, caller: Caller
    ) -> pb.ReadBufferResponse:
        buffer = self.sessions.find(request.handle, Buffer)
        array = await asyncio.to_thread(buffer.copy_to, request.size)
        wire.check_fits_message([array])
        return pb.ReadBufferResponse(data=array.tobytes())

    async def OpenStream(
        self, request: pb.OpenStreamRequest, caller: Caller
    ) -> pb.OpenStreamResponse:
        session = self.sessions.named(request.session)
        return pb.OpenStreamResponse(handle=self.sessions.add(session, StreamState(session.client)))

    async def ResetStream(
        self, request: pb.ResetStreamRequest, caller: Caller
    ) -> pb.ResetStreamResponse:
        state = self.sessions.find(request.handle, StreamState)
        await asyncio.to_thread(state.reset, request.keep_resources)  # It waits for a run.
        return pb.ResetStreamResponse()

    async def Release(self, request: pb.ReleaseRequest, caller: Caller) -> pb.ReleaseResponse:
        await free_in_background(self.sessions.release(request.handle))
        return pb.ReleaseResponse()


def needs_loading(message: pb.ExecuteRequest) -> bool:
    """Whether its model may have to be read or compiled first."""
    names_content = message.HasField("upload") or message.handle.startswith(KEY_PREFIX)
    return names_content and not message.execution
