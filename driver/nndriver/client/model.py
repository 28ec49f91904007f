"""A prepared model behind a socket, with its reusable executions."""

import math
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from nndriver.backend.context import Terms
from nndriver.client.binding import Binding, Recipe, session_for_models
from nndriver.client.burst import RemoteBurst, open_burst
from nndriver.client.connection import Connection
from nndriver.client.futures import run_fenced
from nndriver.client.losses import Lost
from nndriver.client.requests import (
    DEFAULT_OPTIONS,
    UNLIMITED,
    BoundRequest,
    Options,
    Request,
    Result,
    time_left_ns,
)
from nndriver.client.run import AsyncRun, Run, Uploads, nanoseconds
from nndriver.client.session import Handle, Session
from nndriver.client.sharing import LEAST_SHARED_BYTES, Sharing, Tray, load_inline
from nndriver.client.stream import RemoteStream
from nndriver.engine.inputs import as_array, at_input, check_count
from nndriver.engine.outputs import ShortOutputError, check_byte_counts
from nndriver.errors import DriverError, ErrorStatus, UnknownName, invalid
from nndriver.interface import FallbackWarning, Inputs, PreparedModel, Stream, Timing
from nndriver.model.types import Array, is_known
from nndriver.transport import wire
from nndriver.transport.memory import aligned
from nndriver.v1 import driver_pb2 as pb


class RemotePreparedModel(PreparedModel):
    def __init__(
        self,
        connection: Connection,
        session: Session,
        response: pb.PrepareResponse,
        recipe: Recipe | None = None,
    ) -> None:
        """Without a recipe it ends with its session, as the HAL's models do."""
        self.connection = connection
        self.binding = Binding(session, response)
        self.uploads = Uploads()
        self._recipe = recipe
        self._rebinding = threading.Lock()
        self._is_released = False
        self._warnings_shown: Counter[str] = Counter()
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

    @property
    def sharing(self) -> Sharing:
        return self.binding.session.sharing

    @property
    def variable_names(self) -> tuple[str, ...] | None:
        """None if they are not known."""
        if self._recipe is None:
            return None
        variables = self._recipe.model.variables
        return variables.read + variables.written

    def execute(self, inputs: Inputs, *, output_sizes: Sequence[int] | None = None) -> list[Array]:
        if output_sizes is not None:
            check_byte_counts(output_sizes, len(self.outputs))
            return Run(self, inputs, output_sizes=output_sizes).execute()[0]
        try:
            outputs = self.binding.lanes.execute(self, inputs)
        except Lost as loss:
            return Run(self, inputs).repeat(loss)[0]
        return Run(self, inputs).execute()[0] if outputs is None else outputs

    def execute_timed(self, inputs: Inputs, *, kernels: bool = False) -> tuple[list[Array], Timing]:
        run = Run(self, inputs, measure_timing=True, measure_kernels=kernels)
        outputs, response = run.execute()
        return outputs, wire.decode_timing(response.timing)

    def execute_async(
        self, inputs: Inputs, *, timeout: float | None = None, loop_timeout: float | None = None
    ) -> Future[list[Array]]:
        Terms().limit(timeout, loop_timeout)
        try:
            run = AsyncRun(self, inputs, loop_timeout_ns=nanoseconds(loop_timeout))
        except DriverError as error:  # As in process, it is the future that fails.
            failed: Future[list[Array]] = Future()
            failed.set_exception(error)
            return failed
        return run.start(timeout)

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
        session = self.binding.session
        bound = self.bind(request, replace(options, deadline_ns=UNLIMITED))
        with self.connection.calling():
            response = self.connection.stub.CreateExecution(bound.message)
        return RemoteExecution(self.connection, Handle(session, response.handle), bound)

    def release(self) -> None:
        self._is_released = True
        self.binding.release()

    def stream(self, sharing: Stream | None = None) -> Stream:
        return RemoteStream(self, sharing)

    def check_usable(self) -> None:
        if self._is_released:
            raise invalid("the prepared model has been released")
        if self.connection.closed:
            raise self.connection.lost("")

    def held_name(self) -> str:
        self.check_usable()
        return self.binding.name

    def rebind(self, interrupted: bool) -> None:
        """Prepares again if its session has ended: once, however many threads ask."""
        with self._rebinding:
            if not self.binding.session.is_open:
                session = self.connection.session()
                response = self._prepare(session_for_models(session), interrupted)
                self._adopt(Binding(session, response, is_cleared=interrupted), response)

    def bind_at_home(self, session: Session) -> Binding:
        """With a handle in that session, which a stream needs."""

        def prepare() -> pb.PrepareResponse:
            response = self._prepare(session.name, False)
            if response.handle == response.key:
                raise UnknownName(ErrorStatus.INVALID_ARGUMENT, "unknown session")
            return response

        with self._rebinding:
            if self.binding.session is not session or self.binding.handle is None:
                response = session.at_home(prepare)
                self._adopt(Binding(session, response), response)
            return self.binding

    def upload(self) -> pb.Upload:
        return self._known_recipe().upload()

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
        if response.warnings:
            self._note_placement(response)
        if short := response.output_shapes:
            raise ShortOutputError(
                [tuple(each.shape) for each in short], [each.is_sufficient for each in short]
            )
        views = [*map(tray.view if tray else wire.decode_tensor, response.outputs)]
        if self._has_free_outputs or tray:
            self.output_bytes = sum(aligned(each.nbytes) for each in views)
        return views

    def load(
        self, sharing: Sharing, request: pb.ExecuteRequest, arrays: list[Array | None]
    ) -> Tray | None:
        size = sum([each.nbytes for each in arrays if each is not None], self.output_bytes)
        if size >= LEAST_SHARED_BYTES and sharing.is_possible:
            tray = sharing.take_tray()
            if tray:
                tray.load(sharing, request, arrays, self.output_bytes)
                return tray
        load_inline(request, arrays)
        return None

    def unload(
        self, sharing: Sharing, response: pb.ExecuteResponse, tray: Tray | None
    ) -> list[Array]:
        outputs = [each.copy() for each in self.views(response, tray)]
        if tray:
            sharing.give_back(tray)
        return outputs

    def _known_recipe(self) -> Recipe:
        if self._recipe is None:
            message = f"the service at {self.connection.address} no longer has the model"
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message)
        return self._recipe

    def _prepare(self, session: str, interrupted: bool) -> pb.PrepareResponse:
        self.check_usable()
        return self._known_recipe().prepare(self.connection, session, interrupted, self.binding.key)

    def _adopt(self, binding: Binding, response: pb.PrepareResponse) -> None:
        self.binding = binding
        if self._is_released:  # Meanwhile, by another thread.
            self.binding.release()
        self._note_placement(response)

    def _note_placement(self, response: pb.PrepareResponse | pb.ExecuteResponse) -> None:
        self.placement = list(response.placement)
        fresh = Counter(response.warnings) - self._warnings_shown
        self._warnings_shown += fresh
        for message in fresh.elements():
            warnings.warn(message, FallbackWarning, stacklevel=4)


class RemoteExecution:
    """A request and its settings, which the service has checked once."""

    def __init__(self, connection: Connection, handle: Handle, bound: BoundRequest) -> None:
        self._connection, self._handle, self._bound = connection, handle, bound

    def execute(self, deadline_ns: int = UNLIMITED) -> Result:
        request, connection = self._request(deadline_ns), self._connection
        request.contents.extend(self._bound.contents())
        return self._bound.result(connection.execute(request))

    def execute_fenced(
        self,
        wait_for: Sequence[Future[Any]] = (),
        deadline_ns: int = UNLIMITED,
        duration_ns: int = UNLIMITED,
    ) -> Future[Result]:
        launch, connection = self._request(deadline_ns), self._connection
        return run_fenced(connection, launch, self._bound, wait_for, deadline_ns, duration_ns)

    def release(self) -> None:
        self._handle.release()

    def _request(self, deadline_ns: int) -> pb.ExecuteRequest:
        return pb.ExecuteRequest(execution=self._handle.name, timeout_ns=time_left_ns(deadline_ns))
