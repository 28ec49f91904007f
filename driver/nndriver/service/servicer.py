"""The calls of `driver.proto`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn, TypeVar

import grpc

from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.runtime.buffers import Buffer, Role, cleared_on_failure
from nndriver.runtime.local import LocalDevice
from nndriver.runtime.state import VariableStore
from nndriver.service import wire
from nndriver.service.calls import Call, failure_of
from nndriver.service.dumps import Dumps
from nndriver.service.models import Preparation, ServedModel
from nndriver.service.pooled_execution import PooledExecution
from nndriver.service.sessions import Sessions
from nndriver.service.settings import Settings
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverServicer

_Message = TypeVar("_Message")


def _abort(context: grpc.ServicerContext, cause: Exception) -> NoReturn:
    failure = failure_of(cause)
    context.set_trailing_metadata(((wire.STATUS_KEY, failure.status),))
    context.abort(wire.GRPC_CODES[ErrorStatus[failure.status]], failure.message)


@contextmanager
def _reported(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Exception as cause:
        _abort(context, cause)


class Servicer(DriverServicer):
    def __init__(self, device: LocalDevice, sessions: Sessions, settings: Settings) -> None:
        self._device = device
        self._sessions = sessions
        self._unsupported = settings.unsupported_operations
        folder = settings.dump_folder
        self._dumps = Dumps(folder, settings.profile) if folder else None
        self.local_socket = ""
        self._idle_calls: set[Callable[[], object]] = set()
        """What ends each call that is waiting for its client."""
        self._stopping = False

    def end_idle_calls(self) -> None:
        """They never end by themselves, and would hold up a graceful stop."""
        self._stopping = True
        for end in self._idle_calls.copy():
            end()

    def GetCapabilities(
        self, request: pb.GetCapabilitiesRequest, context: grpc.ServicerContext
    ) -> pb.GetCapabilitiesResponse:
        with _reported(context):
            return wire.encode_capabilities(self._device.get_capabilities())

    def GetSupportedOperations(
        self, request: pb.GetSupportedOperationsRequest, context: grpc.ServicerContext
    ) -> pb.GetSupportedOperationsResponse:
        with _reported(context):
            answers = self._device.explain_support(wire.decode_model(request.model))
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
        with _reported(context):
            session = self._sessions.open()
        ended = threading.Event()
        self._idle_calls.add(ended.set)
        try:
            if context.add_callback(ended.set) and not self._stopping:
                yield pb.OpenSessionResponse(session=session.name, local_socket=self.local_socket)
                ended.wait()
        finally:
            self._idle_calls.remove(ended.set)
            if not self._stopping:  # Calls that are draining still need their models.
                self._sessions.close(session)

    def Prepare(
        self, request: pb.PrepareRequest, context: grpc.ServicerContext
    ) -> pb.PrepareResponse:
        with _reported(context):
            preparation = Preparation(self._sessions, request, context.is_active)
            return preparation.finish(self._device, self._dumps)

    def PrepareInBackground(
        self, request: pb.PrepareRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.PrepareProgress]:
        with _reported(context):
            preparation = Preparation(self._sessions, request, context.is_active)
            yield pb.PrepareProgress()
            yield pb.PrepareProgress(prepared=preparation.finish(self._device, self._dumps))

    def Execute(
        self, request: pb.ExecuteRequest, context: grpc.ServicerContext
    ) -> pb.ExecuteResponse:
        try:
            return Call(self._sessions, request, context.is_active).run()
        except Exception as cause:
            _abort(context, cause)

    def ExecuteBurst(
        self, request_iterator: Iterator[pb.ExecuteRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.ExecuteResponse]:
        while (request := self._next(request_iterator, context)) is not None:
            try:
                response = Call(self._sessions, request, context.is_active).run()
            except Exception as cause:
                response = pb.ExecuteResponse(failure=failure_of(cause))
            yield response

    def ExecuteFenced(
        self, request_iterator: Iterator[pb.FencedStep], context: grpc.ServicerContext
    ) -> Iterator[pb.ExecuteResponse]:
        with _reported(context):
            step = self._next(request_iterator, context) or pb.FencedStep()
            require(step.HasField("launch"), "a fenced run must begin with launch")
            call = Call(self._sessions, step.launch, context.is_active)
            call.launch_fenced()
            try:
                yield pb.ExecuteResponse()
                step = self._next(request_iterator, context) or pb.FencedStep()
                if not step.HasField("start"):
                    raise DriverError(ErrorStatus.GENERAL_FAILURE, "the run was never started")
            except BaseException:
                call.abandon()
                raise
            yield call.run_fenced(step.start)

    def CreateExecution(
        self, request: pb.ExecuteRequest, context: grpc.ServicerContext
    ) -> pb.CreateExecutionResponse:
        with _reported(context):
            execution = PooledExecution(self._sessions, request)
            handle = self._sessions.add(self._sessions.named(request.session), execution)
            return pb.CreateExecutionResponse(handle=handle)

    def Allocate(
        self, request: pb.AllocateRequest, context: grpc.ServicerContext
    ) -> pb.AllocateResponse:
        with _reported(context):
            session, roles = self._sessions.named(request.session), []
            for is_input, given in ((True, request.input_roles), (False, request.output_roles)):
                for each in given:
                    require(0 < each.probability <= 1, "a probability must be above 0, at most 1")
                    prepared = session.find(each.model, ServedModel).prepared
                    roles.append(Role(prepared, is_input, each.index))
            buffer = Buffer(request.dimensions, roles)
            handle = self._sessions.add(session, buffer)
            return pb.AllocateResponse(handle=handle, token=buffer.token)

    def WriteBuffer(
        self, request: pb.WriteBufferRequest, context: grpc.ServicerContext
    ) -> pb.WriteBufferResponse:
        with _reported(context):
            buffer = self._sessions.find(request.handle, Buffer)
            with cleared_on_failure([buffer]):
                buffer.copy_from(request.data, request.dimensions)
            return pb.WriteBufferResponse()

    def ReadBuffer(
        self, request: pb.ReadBufferRequest, context: grpc.ServicerContext
    ) -> pb.ReadBufferResponse:
        with _reported(context):
            array = self._sessions.find(request.handle, Buffer).copy_to(request.size)
            wire.check_fits_message([array])
            return pb.ReadBufferResponse(data=array.tobytes())

    def OpenStream(
        self, request: pb.OpenStreamRequest, context: grpc.ServicerContext
    ) -> pb.OpenStreamResponse:
        with _reported(context):
            session = self._sessions.named(request.session)
            return pb.OpenStreamResponse(handle=self._sessions.add(session, VariableStore()))

    def ResetStream(
        self, request: pb.ResetStreamRequest, context: grpc.ServicerContext
    ) -> pb.ResetStreamResponse:
        with _reported(context):
            self._sessions.find(request.handle, VariableStore).reset(request.keep_resources)
            return pb.ResetStreamResponse()

    def Release(
        self, request: pb.ReleaseRequest, context: grpc.ServicerContext
    ) -> pb.ReleaseResponse:
        with _reported(context):
            self._sessions.release(request.handle)
            return pb.ReleaseResponse()

    def _next(self, requests: Iterator[_Message], context: grpc.ServicerContext) -> _Message | None:
        """None once the client has finished or gone, or the service is stopping."""
        self._idle_calls.add(context.cancel)
        try:
            return None if self._stopping else next(requests, None)
        except grpc.RpcError as error:
            error.__traceback__ = None  # gRPC keeps it in a cycle, and it holds the call's memory.
            return None
        finally:
            self._idle_calls.remove(context.cancel)
