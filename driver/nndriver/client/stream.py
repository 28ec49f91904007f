"""A stream behind a socket. Its variables live in one session, and end with it."""

from collections.abc import Callable
from contextlib import suppress

from nndriver.client.binding import Binding, BoundModel
from nndriver.client.connection import Connection
from nndriver.client.execution import Execution, delivered, input_arrays
from nndriver.client.recovery import OutOfReach
from nndriver.client.session import Handle
from nndriver.client.transports.base import Fields, Lost, Outcome, Transport
from nndriver.errors import DriverError, ErrorStatus, invalid
from nndriver.forking import new_lock
from nndriver.interface import Inputs, Stream
from nndriver.model.subgraph import VARIABLE_TENSOR_PREFIX
from nndriver.model.types import Array
from nndriver.v1 import driver_pb2 as pb


class RemoteVariables:
    """Of all the streams that share them. The service frees them when this is dropped."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._lock = new_lock()
        self._handle: Handle | None = None
        """None for as long as no model has variables."""
        self._spoiled = ""
        """The handle of variables that a run may or may not have changed."""
        self._has_resources = self._has_run = False

    def join(self, names: tuple[str, ...]) -> None:
        with self._lock:
            self._has_resources |= not all(x.startswith(VARIABLE_TENSOR_PREFIX) for x in names)
            if self._handle is None:
                self._open()

    def bind(self, model: BoundModel) -> tuple[Handle, Fields]:
        """Their handle, and the fields of a step of this model."""
        handle, binding = self._own_handle(), model.binding
        session = handle.session

        # Later steps spare the system call that asks whether the session is open: the run tells.
        is_bound = binding.session is session and binding.handle and not session.is_inherited
        if not (is_bound and self._has_run and handle.name != self._spoiled):
            binding = self.connection.persist(lambda _: self._in_their_session(model, handle))
            self._has_run = True
        return handle, {"handle": binding.name, "stream": handle.name}

    def spoil(self, handle: Handle) -> DriverError:
        """After a step that got no answer. Gives its error."""
        self.connection.check_open()
        self._spoiled = handle.name
        return self._loss()

    def reset(self, keep_resources: bool) -> None:
        with self._lock:
            self.connection.check_open()
            if (handle := self._handle) is None:
                return
            if self._is_intact(handle):
                request = pb.ResetStreamRequest(handle=handle.name, keep_resources=keep_resources)
                with suppress(Lost, OutOfReach):
                    handle.session.at_home(lambda: handle.session.call("ResetStream", request))
                    self._has_run &= keep_resources and self._has_resources
                    return
                self._spoiled = handle.name
            if keep_resources and self._has_resources and self._has_run:
                raise self._loss("its resource variables cannot be kept")
            self._open()

    def _in_their_session(self, model: BoundModel, handle: Handle) -> Binding:
        if not self._is_intact(handle):
            raise self._loss()
        return model.in_session(handle.session)

    def _own_handle(self) -> Handle:
        """A forked child gets variables of its own, if no run has changed the initial ones."""
        with self._lock:
            assert self._handle is not None
            if self._handle.session.is_inherited and not self._has_run:
                self._open()
            return self._handle

    def _open(self) -> None:
        def attempt(_: bool) -> Handle:
            session = self.connection.session()
            request = pb.OpenStreamRequest(session=session.name)
            return Handle(
                session, session.at_home(lambda: session.call("OpenStream", request)).handle
            )

        try:
            self._handle = self.connection.persist(attempt)
        except OutOfReach:  # If the balancer has only moved this client, a new session works.
            self._handle = self.connection.persist(attempt)
        self._has_run = False

    def _is_intact(self, handle: Handle) -> bool:
        return handle.session.is_open and handle.name != self._spoiled

    def _loss(self, advice: str = "reset() starts it afresh") -> DriverError:
        cause = f"the service at {self.connection.address} has stopped or was cut off"
        if self._handle and self._handle.session.is_inherited:
            cause = "it stays with the process that this one was forked from"
        message = f"the stream's state is lost, since {cause}; {advice}"
        return DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message)


class _Step:
    """One run of a stream. It may be sent ahead of `receive`."""

    _sent: Callable[[], Outcome] | None = None

    def __init__(self, variables: RemoteVariables, model: BoundModel, inputs: Inputs) -> None:
        model.check_usable()
        self._variables, self._model, self._inputs = variables, model, input_arrays(model, inputs)
        self._handle, self._fields = variables.bind(model)

    def send(self) -> None:
        try:
            self._sent = self._transport().send(
                self._fields, self._inputs, self._model.output_bytes
            )
        except Lost:
            raise self._variables.spoil(self._handle) from None

    def receive(self) -> list[Array]:
        try:
            return delivered(self._model, self._handle.session.at_home(self._attempt))[1]
        except Lost:
            raise self._variables.spoil(self._handle) from None

    def _attempt(self) -> Outcome:
        if sent := self._sent:
            self._sent = None
            return sent()
        self._model.check_usable()
        return self._transport().execute(self._fields, self._inputs, self._model.output_bytes)

    def _transport(self) -> Transport:
        return self._handle.session.transport(self._fields["handle"], None, self._handle.name)


class RemoteStream(Stream):
    def __init__(
        self, model: BoundModel, names: tuple[str, ...] | None, sharing: Stream | None
    ) -> None:
        """`names` are those of the model's variables, or None if they are not known."""
        if sharing is None:
            variables = RemoteVariables(model.connection)
        elif isinstance(sharing, RemoteStream) and sharing._held().connection is model.connection:
            variables = sharing._held()
        else:
            raise invalid("streams can share variables only within one device")
        model.connection.check_open()
        self.model, self._is_stateful = model, names is None or bool(names)
        if self._is_stateful:
            variables.join(names or ())
        self._variables: RemoteVariables | None = variables

    def execute(self, inputs: Inputs) -> list[Array]:
        variables = self._held()
        if self._is_stateful:
            return _Step(variables, self.model, inputs).receive()
        return Execution(self.model, inputs).run()[1]

    def send(self, inputs: Inputs) -> Callable[[], list[Array]]:
        """Begins a step, and gives the function that waits for its outputs."""
        variables = self._held()
        if not self._is_stateful:
            return Execution(self.model, inputs).start().result
        (step := _Step(variables, self.model, inputs)).send()
        return step.receive

    def reset(self, *, keep_resources: bool = False) -> None:
        self._held().reset(keep_resources)

    def close(self) -> None:
        self._variables = None

    def _held(self) -> RemoteVariables:
        if self._variables is None:
            raise invalid("the stream has been closed")
        return self._variables
