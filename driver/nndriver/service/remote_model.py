"""A prepared model behind a socket, with its streams and reusable executions."""

import math
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from nndriver.errors import DriverError, invalid
from nndriver.model.types import Array, is_known
from nndriver.runtime.inputs import as_array, at_input, check_count
from nndriver.runtime.interface import FallbackWarning, Inputs, PreparedModel, Stream, Timing
from nndriver.runtime.outputs import ShortOutputError, check_byte_counts
from nndriver.runtime.terms import Terms
from nndriver.service import wire
from nndriver.service.connection import Connection, Handle
from nndriver.service.futures import after_call, run_fenced
from nndriver.service.lanes import Lanes
from nndriver.service.memory import aligned
from nndriver.service.remote_burst import RemoteBurst, open_burst
from nndriver.service.requests import (
    DEFAULT_OPTIONS,
    UNLIMITED,
    BoundRequest,
    Options,
    Request,
    Result,
    time_left_ns,
)
from nndriver.service.sharing import LEAST_SHARED_BYTES, Sharing, Tray, load_inline
from nndriver.v1 import driver_pb2 as pb

_LONGEST_SECONDS = 2**32


def _nanoseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(min(seconds, _LONGEST_SECONDS) * 1e9)


class RemotePreparedModel(PreparedModel):
    def __init__(
        self, connection: Connection, sharing: Sharing, response: pb.PrepareResponse
    ) -> None:
        self.connection = connection
        self.sharing = sharing
        self._handle = Handle(connection, response.handle)
        self._lanes = Lanes(sharing)
        self._warnings_shown = 0
        self.inputs = [wire.decode_tensor_info(each) for each in response.inputs]
        self.outputs = [wire.decode_tensor_info(each) for each in response.outputs]
        # Strings are never sent as they come.
        self._plain_dtypes = [
            None if each.dtype.hasobject else (each.dtype,) for each in self.inputs
        ]
        self.output_bytes = sum(
            aligned(math.prod(each.shape) * each.dtype.itemsize)
            for each in self.outputs
            if is_known(each.shape)
        )
        """The room that the next outputs are likely to need."""
        self._has_free_outputs = not all(is_known(each.shape) for each in self.outputs)
        self._note_placement(response)

    def execute(self, inputs: Inputs, *, output_sizes: Sequence[int] | None = None) -> list[Array]:
        if output_sizes is None:
            outputs = self._lanes.execute(self, inputs)
            return self.call(inputs, pb.ExecuteRequest())[0] if outputs is None else outputs
        check_byte_counts(output_sizes, len(self.outputs))
        return self.call(inputs, pb.ExecuteRequest(output_sizes=output_sizes))[0]

    def execute_timed(self, inputs: Inputs, *, kernels: bool = False) -> tuple[list[Array], Timing]:
        request = pb.ExecuteRequest(measure_timing=True, measure_kernels=kernels)
        outputs, response = self.call(inputs, request)
        return outputs, wire.decode_timing(response.timing)

    def execute_async(
        self, inputs: Inputs, *, timeout: float | None = None, loop_timeout: float | None = None
    ) -> Future[list[Array]]:
        Terms().limit(timeout, loop_timeout)
        request = pb.ExecuteRequest(
            timeout_ns=_nanoseconds(timeout), loop_timeout_ns=_nanoseconds(loop_timeout)
        )
        try:
            request.handle, arrays = self.held_name(), self.arrays(inputs)
            tray = self._load(request, arrays)
            with self.connection.calling():
                call = self.connection.stub.Execute.future(request)
        except DriverError as error:  # As in process, it is the future that fails.
            failed: Future[list[Array]] = Future()
            failed.set_exception(error)
            return failed

        def finish() -> list[Array]:
            arrays.clear()  # Kept until now, since the service may read them where they lie.
            return self._unload(call.result(), tray)

        return after_call(self.connection, call, finish)

    def burst(self) -> RemoteBurst:
        return open_burst(self)

    def execute_request(self, request: Request, options: Options = DEFAULT_OPTIONS) -> Result:
        bound = self.bind(request, options)
        return bound.result(self.connection.execute(bound.with_contents()))

    def execute_fenced(
        self,
        request: Request,
        wait_for: Sequence[Future[Any]] = (),
        options: Options = DEFAULT_OPTIONS,
        duration_ns: int = UNLIMITED,
    ) -> Future[Result]:
        """A fence is any future: a result fires it, and an exception fails it."""
        bound = self.bind(request, options)
        return run_fenced(
            self.connection, bound.message, bound, wait_for, options.deadline_ns, duration_ns
        )

    def reusable(self, request: Request, options: Options = DEFAULT_OPTIONS) -> "RemoteExecution":
        bound = self.bind(request, replace(options, deadline_ns=UNLIMITED))
        with self.connection.calling():
            response = self.connection.stub.CreateExecution(bound.message)
        return RemoteExecution(Handle(self.connection, response.handle), bound)

    def release(self) -> None:
        self._lanes.close()
        self._handle.release()

    def stream(self, sharing: Stream | None = None) -> Stream:
        if sharing is None:
            with self.connection.calling():
                request = pb.OpenStreamRequest(session=self.connection.session())
                opened = self.connection.stub.OpenStream(request)
            return RemoteStream(self, Handle(self.connection, opened.handle))
        if (
            not isinstance(sharing, RemoteStream)
            or sharing.open_handle().connection is not self.connection
        ):
            raise invalid("streams can share variables only within one device")
        return RemoteStream(self, sharing.open_handle())

    def call(
        self, inputs: Inputs, request: pb.ExecuteRequest
    ) -> tuple[list[Array], pb.ExecuteResponse]:
        request.handle = self.held_name()
        tray = self._load(request, self.arrays(inputs))
        response = self.connection.execute(request)
        return self._unload(response, tray), response

    def held_name(self) -> str:
        if not self._handle.is_held:
            raise invalid("the prepared model has been released")
        if self.connection.closed:
            raise self.connection.lost("")
        return self._handle.name

    def bind(self, request: Request, options: Options) -> BoundRequest:
        return BoundRequest(self.sharing, self.held_name(), request, options)

    def arrays(self, inputs: Inputs) -> list[Array | None]:
        if type(inputs) is list and self._plain_dtypes == [
            type(each) is np.ndarray and (each.dtype,) for each in inputs
        ]:
            return [*inputs]
        check_count(inputs, len(self.inputs))
        arrays: list[Array | None] = []
        try:
            for value, info in zip(inputs, self.inputs, strict=True):
                arrays.append(None if value is None else as_array(value, info.dtype))
        except DriverError as error:
            raise at_input(error, len(arrays), info.name) from None
        return arrays

    def views(self, response: pb.ExecuteResponse, tray: Tray | None) -> list[Array]:
        """Of the outputs, for the caller to copy."""
        if len(response.warnings) > self._warnings_shown:
            self._note_placement(response)
        if short := response.output_shapes:
            raise ShortOutputError(
                [tuple(each.shape) for each in short], [each.is_sufficient for each in short]
            )
        views = [*map(tray.view if tray else wire.decode_tensor, response.outputs)]
        if self._has_free_outputs or tray:
            self.output_bytes = sum(aligned(each.nbytes) for each in views)
        return views

    def _load(self, request: pb.ExecuteRequest, arrays: list[Array | None]) -> Tray | None:
        size = sum([each.nbytes for each in arrays if each is not None], self.output_bytes)
        if size >= LEAST_SHARED_BYTES and self.sharing.is_possible:
            tray = self.sharing.take_tray()
            if tray:
                tray.load(self.sharing, request, arrays, self.output_bytes)
                return tray
        load_inline(request, arrays)
        return None

    def _unload(self, response: pb.ExecuteResponse, tray: Tray | None) -> list[Array]:
        outputs = [each.copy() for each in self.views(response, tray)]
        if tray:
            self.sharing.give_back(tray)
        return outputs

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


class RemoteExecution:
    """A request and its settings, which the service has checked once."""

    def __init__(self, handle: Handle, bound: BoundRequest) -> None:
        self._handle, self._bound = handle, bound

    def execute(self, deadline_ns: int = UNLIMITED) -> Result:
        request, connection = self._request(deadline_ns), self._handle.connection
        request.contents.extend(self._bound.contents())
        return self._bound.result(connection.execute(request))

    def execute_fenced(
        self,
        wait_for: Sequence[Future[Any]] = (),
        deadline_ns: int = UNLIMITED,
        duration_ns: int = UNLIMITED,
    ) -> Future[Result]:
        launch, connection = self._request(deadline_ns), self._handle.connection
        return run_fenced(connection, launch, self._bound, wait_for, deadline_ns, duration_ns)

    def release(self) -> None:
        self._handle.release()

    def _request(self, deadline_ns: int) -> pb.ExecuteRequest:
        return pb.ExecuteRequest(execution=self._handle.name, timeout_ns=time_left_ns(deadline_ns))
