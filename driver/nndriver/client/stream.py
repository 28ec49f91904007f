"""A stream behind a socket. Its variables live in one session, and end with it."""

from contextlib import suppress

from nndriver.client.binding import Binding, BoundModel
from nndriver.client.connection import Connection
from nndriver.client.execution import Execution, delivered, input_arrays
from nndriver.client.recovery import OutOfReach
from nndriver.client.session import Handle
from nndriver.client.transports.base import Lost, Outcome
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

    def execute(self, model: BoundModel, inputs: Inputs) -> list[Array]:
        model.check_usable()
        arrays, handle = input_arrays(model, inputs), self._own_handle()
        session, binding = handle.session, model.binding

        def bind(_: bool) -> Binding:
            if not self._is_intact(handle):
                raise self._loss()
            return model.in_session(session)

        def run() -> Outcome:
            model.check_usable()
            fields = {"handle": binding.name, "stream": handle.name}
            return session.transport(binding.name).execute(fields, arrays, model.output_bytes)

        # Later steps spare the system call that asks whether the session is open: the run tells.
        is_bound = binding.session is session and binding.handle and not session.is_inherited
        if not (is_bound and self._has_run and handle.name != self._spoiled):
            binding, self._has_run = self.connection.persist(bind), True
        try:
            return delivered(model, session.at_home(run))[1]
        except Lost:
            self.connection.check_open()
            self._spoiled = handle.name
            raise self._loss() from None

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
        self._model, self._is_stateful = model, names is None or bool(names)
        if self._is_stateful:
            variables.join(names or ())
        self._variables: RemoteVariables | None = variables

    def execute(self, inputs: Inputs) -> list[Array]:
        variables = self._held()
        if self._is_stateful:
            return variables.execute(self._model, inputs)
        return Execution(self._model, inputs).run()[1]

    def reset(self, *, keep_resources: bool = False) -> None:
        self._held().reset(keep_resources)

    def close(self) -> None:
        self._variables = None

    def _held(self) -> RemoteVariables:
        if self._variables is None:
            raise invalid("the stream has been closed")
        return self._variables
