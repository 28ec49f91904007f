"""The calls of `driver.proto`."""

import threading
from collections.abc import Iterator
from dataclasses import replace

import grpc

from nndriver.engine.buffers import Buffer, Role, cleared_on_failure
from nndriver.engine.device import LocalDevice
from nndriver.engine.state import VariableStore
from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.server.callers import caller_of, stated_client, terms_of
from nndriver.server.calls.execution import Call
from nndriver.server.calls.pooled_execution import PooledExecution
from nndriver.server.calls.preparation import Models, Preparation, ServedModel
from nndriver.server.frontends.failures import abort, failure_of, reported
from nndriver.server.frontends.idle_calls import IdleCalls
from nndriver.server.settings import Settings
from nndriver.transport import wire
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverServicer


class Servicer(DriverServicer):
    def __init__(
        self, device: LocalDevice, models: Models, settings: Settings, idle: IdleCalls
    ) -> None:
        self._device = device
        self._models, self._sessions = models, models.sessions
        self._unsupported = settings.unsupported_operations
        self.local_socket = ""
        self._idle = idle

    def GetCapabilities(
        self, request: pb.GetCapabilitiesRequest, context: grpc.ServicerContext
    ) -> pb.GetCapabilitiesResponse:
        with reported(context):
            return wire.encode_capabilities(self._device.get_capabilities())

    def GetSupportedOperations(
        self, request: pb.GetSupportedOperationsRequest, context: grpc.ServicerContext
    ) -> pb.GetSupportedOperationsResponse:
        with reported(context):
            terms, library = terms_of(context), self._models.library
            answers = library.explain_support(request.model, terms, request.interrupted)
            for position in self._unsupported.intersection(range(len(answers))):
                answer = answers[position]
                if answer.backend:
                    refusal = {answer.backend: "the service was told to report it as unsupported"}
                    answers[position] = replace(
                        answer, backend=None, refusals=answer.refusals | refusal
                    )
            return pb.GetSupportedOperationsResponse(operations=map(wire.encode_support, answers))

    def OpenSession(
        self, request: pb.OpenSessionRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.OpenSessionResponse]:
        with reported(context):
            session = self._sessions.open(stated_client(context))
        ended = threading.Event()
        opened = pb.OpenSessionResponse(session=session.name, local_socket=self.local_socket)
        try:
            with self._idle.ended_by(ended.set):
                if context.add_callback(ended.set) and not self._idle.is_stopping:
                    yield opened
                    ended.wait()
        finally:
            if not self._idle.is_stopping:  # Calls that are draining still need their models.
                self._sessions.close(session)

    def Prepare(
        self, request: pb.PrepareRequest, context: grpc.ServicerContext
    ) -> pb.PrepareResponse:
        with reported(context):
            preparation = Preparation(self._models, request, caller_of(context))
            return preparation.finish()

    def PrepareInBackground(
        self, request: pb.PrepareRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.PrepareProgress]:
        with reported(context):
            preparation = Preparation(self._models, request, caller_of(context))
            yield pb.PrepareProgress()
            yield pb.PrepareProgress(prepared=preparation.finish())

    def Execute(
        self, request: pb.ExecuteRequest, context: grpc.ServicerContext
    ) -> pb.ExecuteResponse:
        try:
            return Call(self._models, request, caller_of(context)).run()
        except Exception as cause:
            abort(context, cause)

    def ExecuteBurst(
        self, request_iterator: Iterator[pb.ExecuteRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.ExecuteResponse]:
        while (request := self._idle.next(request_iterator, context)) is not None:
            try:
                response = Call(self._models, request, caller_of(context)).run()
            except Exception as cause:
                response = pb.ExecuteResponse(failure=failure_of(cause))
            yield response

    def ExecuteFenced(
        self, request_iterator: Iterator[pb.FencedStep], context: grpc.ServicerContext
    ) -> Iterator[pb.ExecuteResponse]:
        with reported(context):
            step = self._idle.next(request_iterator, context) or pb.FencedStep()
            require(step.HasField("launch"), "a fenced run must begin with launch")
            call = Call(self._models, step.launch, caller_of(context))
            call.launch_fenced()
            try:
                yield pb.ExecuteResponse()
                step = self._idle.next(request_iterator, context) or pb.FencedStep()
                if not step.HasField("start"):
                    raise DriverError(ErrorStatus.GENERAL_FAILURE, "the run was never started")
            except BaseException:
                call.abandon()
                raise
            yield call.run_fenced(step.start)

    def CreateExecution(
        self, request: pb.ExecuteRequest, context: grpc.ServicerContext
    ) -> pb.CreateExecutionResponse:
        with reported(context):
            model = self._sessions.find(request.handle, ServedModel)
            execution = PooledExecution(self._sessions, model, request)
            handle = self._sessions.add(self._sessions.named(request.session), execution)
            return pb.CreateExecutionResponse(handle=handle)

    def Allocate(
        self, request: pb.AllocateRequest, context: grpc.ServicerContext
    ) -> pb.AllocateResponse:
        with reported(context):
            session, roles = self._sessions.named(request.session), []
            for is_input, given in ((True, request.input_roles), (False, request.output_roles)):
                for each in given:
                    require(0 < each.probability <= 1, "a probability must be above 0, at most 1")
                    prepared = session.find(each.model, ServedModel).prepared
                    roles.append(Role(prepared, is_input, each.index))
            buffer = Buffer(request.dimensions, roles, session.client)
            handle = self._sessions.add(session, buffer)
            return pb.AllocateResponse(handle=handle, token=buffer.token)

    def WriteBuffer(
        self, request: pb.WriteBufferRequest, context: grpc.ServicerContext
    ) -> pb.WriteBufferResponse:
        with reported(context):
            buffer = self._sessions.find(request.handle, Buffer)
            with cleared_on_failure([buffer]):
                buffer.copy_from(request.data, request.dimensions)
            return pb.WriteBufferResponse()

    def ReadBuffer(
        self, request: pb.ReadBufferRequest, context: grpc.ServicerContext
    ) -> pb.ReadBufferResponse:
        with reported(context):
            array = self._sessions.find(request.handle, Buffer).copy_to(request.size)
            wire.check_fits_message([array])
            return pb.ReadBufferResponse(data=array.tobytes())

    def OpenStream(
        self, request: pb.OpenStreamRequest, context: grpc.ServicerContext
    ) -> pb.OpenStreamResponse:
        with reported(context):
            session = self._sessions.named(request.session)
            return pb.OpenStreamResponse(handle=self._sessions.add(session, VariableStore()))

    def ResetStream(
        self, request: pb.ResetStreamRequest, context: grpc.ServicerContext
    ) -> pb.ResetStreamResponse:
        with reported(context):
            self._sessions.find(request.handle, VariableStore).reset(request.keep_resources)
            return pb.ResetStreamResponse()

    def Release(
        self, request: pb.ReleaseRequest, context: grpc.ServicerContext
    ) -> pb.ReleaseResponse:
        with reported(context):
            self._sessions.release(request.handle)
            return pb.ReleaseResponse()
