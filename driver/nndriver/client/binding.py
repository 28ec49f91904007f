"""Keeps a model prepared in whichever session is current."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, cast

from nndriver.client.connection import Connection
from nndriver.client.recovery import UploadPolicy
from nndriver.client.session import Handle, Session
from nndriver.client.transports.base import Fields
from nndriver.errors import DriverError, ErrorStatus, UnknownName, invalid
from nndriver.forking import new_lock
from nndriver.interface import FallbackWarning, Priority
from nndriver.model.types import is_known
from nndriver.transport import wire
from nndriver.transport.memory import aligned
from nndriver.transport.uploads import Upload, options_message
from nndriver.v1 import driver_pb2 as pb

_REFUSALS_OF_OPTIONS = (
    "the request has no model",
    "the request has more than one of a model, a cache and a key",
)
"""What the released service answers to `Model.rewired` or a name, and to options beside a key."""


class ModelName(NamedTuple):
    """Of a model that the service has loaded from a file."""

    name: str
    version: str
    options: pb.Model | None
    """With no format."""


class Binding:
    """A model's names in one session."""

    def __init__(self, session: Session, response: pb.PrepareResponse, is_cleared: bool) -> None:
        self.session, self.name, self.key = session, response.handle, response.key
        self.fields: Fields = {"handle": self.name}
        """Of a plain run."""
        self.is_cleared = is_cleared
        """Whether its worker has said that a run which was cut off may be repeated."""
        self.handle = None if self.name == self.key else Handle(session, self.name)
        """None if another replica than the session's has prepared it."""
        if self.handle is None:
            session.note_unknown()


class BoundModel:
    def __init__(
        self,
        connection: Connection,
        source: Upload | ModelName | None,
        priority: Priority = Priority.MEDIUM,
    ) -> None:
        """Without a source, a service that has lost the model cannot be given it again."""
        self.connection, self._source, self._priority = connection, source, priority
        self.uploads = UploadPolicy()
        self.is_released = False
        self._lock = new_lock()
        self._warnings_shown: Counter[str] = Counter()
        self._sibling_key = ""

    @property
    def is_named(self) -> bool:
        return isinstance(self._source, ModelName)

    @property
    def upload(self) -> Upload:
        if not isinstance(source := self._source, Upload):
            message = f"the service at {self.connection.address} no longer has the model"
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message)
        return source

    def share_upload_with(self, other: "BoundModel") -> None:
        """If it is another signature or wiring of these bytes, they need not be sent again."""
        if isinstance(theirs := other._source, Upload) and theirs.content is self.upload.content:
            self._sibling_key = other.binding.key

    def prepare(self, interrupted: bool, key: str = "") -> None:
        session = self.connection.session()
        # Once calls are spread, a handle would be of no use, and hard to release.
        response = self._prepare(
            session, "" if session.is_spread else session.name, interrupted, key
        )
        self.adopt(session, response, is_cleared=interrupted)

    def adopt(
        self, session: Session, response: pb.PrepareResponse, is_cleared: bool = False
    ) -> None:
        self.binding = Binding(session, response, is_cleared)
        self.inputs = [*map(wire.decode_tensor_info, response.inputs)]
        self.outputs = [*map(wire.decode_tensor_info, response.outputs)]
        self.variables = tuple(response.variables)
        """Only of a named or rewired model."""
        self.plain_types = [None if x.dtype.hasobject else (x.dtype,) for x in self.inputs]
        """Strings are never sent as they come."""
        known = (each for each in self.outputs if is_known(each.shape))
        self.output_bytes = sum(aligned(math.prod(x.shape or ()) * x.dtype.itemsize) for x in known)
        if self.is_released:  # Meanwhile, by another thread.
            self.release()
        self.note_placement(response)

    def current(self, may_prepare: bool = False, interrupted: bool = False) -> Binding:
        """In a forked child, or with `may_prepare`, one whose session has ended is made anew."""
        if self.is_released or self.connection.is_closed:
            self.check_usable()
        if may_prepare or self.binding.session.is_inherited:
            with self._lock:
                if not self.binding.session.is_open:
                    self.prepare(interrupted, self.binding.key)
        return self.binding

    def in_session(self, session: Session) -> Binding:
        """With a handle in that very session, which a stream needs."""

        def prepare() -> pb.PrepareResponse:
            response = self._prepare(session, session.name, False, self.binding.key)
            if response.handle == response.key:
                raise UnknownName(ErrorStatus.INVALID_ARGUMENT, "unknown session")
            return response

        with self._lock:
            if self.binding.session is not session or self.binding.handle is None:
                self.adopt(session, session.at_home(prepare))
            return self.binding

    def await_named(self, session: Session, interrupted: bool) -> None:
        """For a replica that lacks a named model's key, as while loading, or for its options."""
        self._prepare(session, "", interrupted, self.binding.key)

    def check_usable(self) -> None:
        if self.is_released:
            raise invalid("the prepared model has been released")
        if self.connection.is_closed:
            self.connection.check_open()

    def release(self) -> None:
        self.is_released, self._source = True, None
        if handle := self.binding.handle:
            handle.release()

    def note_placement(self, response: pb.PrepareResponse | pb.ExecuteResponse) -> None:
        self.placement = list(response.placement)
        fresh = Counter(response.warnings) - self._warnings_shown
        self._warnings_shown += fresh
        for message in fresh.elements():
            warnings.warn(message, FallbackWarning, stacklevel=4)

    def _prepare(
        self, session: Session, name: str, interrupted: bool, key: str
    ) -> pb.PrepareResponse:
        self.check_usable()
        with explaining_old_services(self.connection.address):
            return self._send(session, name, interrupted, key)

    def _send(self, session: Session, name: str, interrupted: bool, key: str) -> pb.PrepareResponse:
        """A key that the service knows saves the upload."""
        request = pb.PrepareRequest(
            session=name, priority=self._priority, key=key, portable=True, interrupted=interrupted
        )
        if isinstance(source := self._source, ModelName):
            request.name, request.version, options = source
            if options is not None:
                request.model.CopyFrom(options)
            try:
                return cast(pb.PrepareResponse, session.call("Prepare", request))
            except UnknownName:  # Going on with other weights would change results unannounced.
                message = f"the model {source.name!r} has been replaced: open it again"
                raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message) from None
        if key:
            with suppress(UnknownName):
                return cast(pb.PrepareResponse, session.call("Prepare", request))
        upload = self.upload
        request.key, request.half = self._sibling_key, upload.half
        if request.key:
            request.model.CopyFrom(options_message(upload.options, upload.wiring)[0])
            try:
                return cast(pb.PrepareResponse, session.call("Prepare", request))
            except DriverError as error:
                if not (isinstance(error, UnknownName) or error.message in _REFUSALS_OF_OPTIONS):
                    raise
        model, attachment = upload.message()
        request.key = ""
        request.model.CopyFrom(model)
        return cast(pb.PrepareResponse, session.call("Prepare", request, attachment))


@contextmanager
def explaining_old_services(address: object) -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        if error.message not in _REFUSALS_OF_OPTIONS:
            raise
        raise invalid(
            f"the service at {address} is too old for this call: upgrade it. It lacks feedback, "
            "a choice of outputs, and named models"
        ) from None
