"""The driver behind a socket, with the interface that it has in process."""

import warnings
from collections.abc import Sequence

from nndriver.errors import DriverError, invalid
from nndriver.formats.model import Model
from nndriver.model.types import Array
from nndriver.runtime.inputs import as_array, at_input, check_count
from nndriver.runtime.interface import (
    Capabilities,
    Device,
    FallbackWarning,
    Inputs,
    OperationSupport,
    PreparedModel,
    Stream,
    Timing,
)
from nndriver.runtime.outputs import ShortOutputError, check_byte_counts
from nndriver.service import wire
from nndriver.service.address import DEFAULT_ADDRESS, Address
from nndriver.service.connection import Connection, Handle
from nndriver.v1 import driver_pb2 as pb


class RemotePreparedModel(PreparedModel):
    def __init__(self, connection: Connection, response: pb.PrepareResponse) -> None:
        self._connection = connection
        self._handle = Handle(connection, response.handle)
        self._warnings_shown = 0
        self.inputs = [wire.decode_tensor_info(each) for each in response.inputs]
        self.outputs = [wire.decode_tensor_info(each) for each in response.outputs]
        self._note_placement(response)

    def execute(self, inputs: Inputs, *, output_sizes: Sequence[int] | None = None) -> list[Array]:
        if output_sizes is not None:
            check_byte_counts(output_sizes, len(self.outputs))
        return self.call(inputs, pb.ExecuteRequest(output_sizes=output_sizes))[0]

    def execute_timed(self, inputs: Inputs, *, kernels: bool = False) -> tuple[list[Array], Timing]:
        request = pb.ExecuteRequest(measure_timing=True, measure_kernels=kernels)
        outputs, timing = self.call(inputs, request)
        return outputs, wire.decode_timing(timing)

    def release(self) -> None:
        self._handle.release()

    def stream(self, sharing: Stream | None = None) -> Stream:
        if sharing is None:
            with self._connection.calling():
                request = pb.OpenStreamRequest(session=self._connection.session())
                opened = self._connection.stub.OpenStream(request)
            return RemoteStream(self, Handle(self._connection, opened.handle))
        if (
            not isinstance(sharing, RemoteStream)
            or sharing.open_handle().connection is not self._connection
        ):
            raise invalid("streams can share variables only within one device")
        return RemoteStream(self, sharing.open_handle())

    def call(self, inputs: Inputs, request: pb.ExecuteRequest) -> tuple[list[Array], pb.Timing]:
        if not self._handle.is_held:
            raise invalid("the prepared model has been released")
        check_count(inputs, len(self.inputs))
        arrays = []
        for position, (value, info) in enumerate(zip(inputs, self.inputs, strict=True)):
            try:
                arrays.append(None if value is None else as_array(value, info.dtype))
            except DriverError as error:
                raise at_input(error, position, info.name) from None
        wire.check_fits_message(arrays)
        request.handle = self._handle.name
        for array in arrays:
            wire.fill_tensor(request.inputs.add(), array)
        with self._connection.calling():
            response = self._connection.stub.Execute(request)
        if len(response.warnings) > self._warnings_shown:
            self._note_placement(response)
        if short := response.output_shapes:
            raise ShortOutputError(
                [tuple(each.shape) for each in short], [each.is_sufficient for each in short]
            )
        return [wire.decode_tensor(each).copy() for each in response.outputs], response.timing

    def _note_placement(self, response: pb.PrepareResponse | pb.ExecuteResponse) -> None:
        self.placement = list(response.placement)
        fresh, self._warnings_shown = (
            response.warnings[self._warnings_shown :],
            len(response.warnings),
        )
        for message in fresh:
            warnings.warn(message, FallbackWarning, stacklevel=4)


class RemoteStream(Stream):
    def __init__(self, prepared: RemotePreparedModel, handle: Handle) -> None:
        self._prepared = prepared
        self._handle: Handle | None = handle

    def execute(self, inputs: Inputs) -> list[Array]:
        return self._prepared.call(inputs, pb.ExecuteRequest(stream=self.open_handle().name))[0]

    def reset(self, *, keep_resources: bool = False) -> None:
        handle = self.open_handle()
        with handle.connection.calling():
            request = pb.ResetStreamRequest(handle=handle.name, keep_resources=keep_resources)
            handle.connection.stub.ResetStream(request)

    def close(self) -> None:
        self._handle = None  # It is released once no stream shares it.

    def open_handle(self) -> Handle:
        if self._handle is None:
            raise invalid("the stream has been closed")
        return self._handle


class RemoteDevice(Device):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get_capabilities(self) -> Capabilities:
        with self._connection.calling():
            response = self._connection.stub.GetCapabilities(pb.GetCapabilitiesRequest())
        return wire.decode_capabilities(response)

    def explain_support(self, model: Model) -> list[OperationSupport]:
        request = pb.GetSupportedOperationsRequest(model=wire.encode_model(model))
        with self._connection.calling():
            response = self._connection.stub.GetSupportedOperations(request)
        return [wire.decode_support(each) for each in response.operations]

    def prepare(self, model: Model, *, half: bool = False) -> PreparedModel:
        request = pb.PrepareRequest(model=wire.encode_model(model), half=half)
        with self._connection.calling():
            request.session = self._connection.session()
            response = self._connection.stub.Prepare(request)
        return RemotePreparedModel(self._connection, response)

    def close(self) -> None:
        self._connection.close()


def connect(address: str = DEFAULT_ADDRESS, timeout: float | None = 10) -> Device:
    """Connects to "unix:PATH" or "HOST:PORT", waiting up to `timeout` seconds for the service."""
    return RemoteDevice(Connection(Address.parse(address), timeout))
