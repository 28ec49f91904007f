"""The RPCs of `driver.proto`."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from nndriver.errors import DriverError, as_driver_error, located
from nndriver.model.types import Array
from nndriver.runtime.local import LocalDevice, LocalPreparedModel
from nndriver.runtime.outputs import ShortOutputError
from nndriver.runtime.state import VariableStore
from nndriver.service import wire
from nndriver.service.sessions import Sessions
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverServicer

_log = logging.getLogger(__name__)

# Details travel percent-encoded in metadata, of which clients take 8 KiB.
_MAX_DETAILS_BYTES = 2000


@contextmanager
def _reported(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Exception as cause:
        if not isinstance(cause, DriverError):
            _log.exception("a call failed")
        error = as_driver_error(cause)
        details = error.message.encode(errors="replace")[:_MAX_DETAILS_BYTES]
        context.set_trailing_metadata(((wire.STATUS_KEY, error.status.name),))
        context.abort(wire.GRPC_CODES[error.status], details.decode(errors="ignore"))


class Servicer(DriverServicer):
    def __init__(self, device: LocalDevice) -> None:
        self._device = device
        self._sessions = Sessions()
        self._open_calls: set[threading.Event] = set()
        self._stopping = False

    def end_session_calls(self) -> None:
        """They never end by themselves, and would hold up a graceful stop."""
        self._stopping = True
        for ended in self._open_calls.copy():
            ended.set()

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
            return pb.GetSupportedOperationsResponse(operations=map(wire.encode_support, answers))

    def OpenSession(
        self, request: pb.OpenSessionRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.OpenSessionResponse]:
        with _reported(context):
            session = self._sessions.open()
        ended = threading.Event()
        self._open_calls.add(ended)
        try:
            if context.add_callback(ended.set) and not self._stopping:
                yield pb.OpenSessionResponse(session=session)
                ended.wait()
        finally:
            self._open_calls.remove(ended)
            if not self._stopping:  # Calls that are draining still need their models.
                self._sessions.close(session)

    def Prepare(
        self, request: pb.PrepareRequest, context: grpc.ServicerContext
    ) -> pb.PrepareResponse:
        with _reported(context):
            self._sessions.check_open(request.session)
            prepared = self._device.prepare(wire.decode_model(request.model), half=request.half)
            return pb.PrepareResponse(
                handle=self._sessions.add(request.session, prepared),
                placement=prepared.placement,
                inputs=map(wire.encode_tensor_info, prepared.inputs),
                outputs=map(wire.encode_tensor_info, prepared.outputs),
                warnings=prepared.warnings,
            )

    def Execute(
        self, request: pb.ExecuteRequest, context: grpc.ServicerContext
    ) -> pb.ExecuteResponse:
        with _reported(context):
            prepared = self._sessions.find(request.handle, LocalPreparedModel)
            store = self._sessions.find(request.stream, VariableStore) if request.stream else None
            inputs: list[Array | None] = []
            for position, tensor in enumerate(request.inputs):
                with located(f"input {position}"):
                    inputs.append(None if tensor.omitted else wire.decode_tensor(tensor))
            response, sizes = pb.ExecuteResponse(), list(request.output_sizes) or None
            try:
                if request.measure_timing or request.measure_kernels:
                    outputs, timing = prepared.execute_timed(
                        inputs, kernels=request.measure_kernels, store=store, output_sizes=sizes
                    )
                    response.timing.CopyFrom(wire.encode_timing(timing))
                else:
                    outputs = prepared.run(inputs, store, None, sizes)
            except ShortOutputError as short:
                outputs = []
                for shape, fitted in zip(short.shapes, short.sufficient, strict=True):
                    response.output_shapes.add(shape=shape, is_sufficient=fitted)
            wire.check_fits_message([*outputs])
            for output in outputs:
                wire.fill_tensor(response.outputs.add(), output)
            if prepared.warnings:
                response.placement.extend(prepared.placement)
                response.warnings.extend(prepared.warnings)
            return response

    def OpenStream(
        self, request: pb.OpenStreamRequest, context: grpc.ServicerContext
    ) -> pb.OpenStreamResponse:
        with _reported(context):
            return pb.OpenStreamResponse(
                handle=self._sessions.add(request.session, VariableStore())
            )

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
