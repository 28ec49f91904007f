"""What stands for a prepared model in one session, and how it is made again in another."""

from contextlib import suppress
from dataclasses import dataclass

from nndriver.client.connection import Connection
from nndriver.client.lanes import Lanes
from nndriver.client.session import Handle, Session
from nndriver.errors import UnknownName
from nndriver.formats.model import Model
from nndriver.interface import Priority
from nndriver.transport import wire
from nndriver.v1 import driver_pb2 as pb


class Binding:
    def __init__(
        self, session: Session, response: pb.PrepareResponse, is_cleared: bool = False
    ) -> None:
        self.session = session
        self.is_cleared = is_cleared
        """Whether its worker has said that a run which was cut off may be repeated."""
        self.name, self.key = response.handle, response.key
        self.handle = None if self.name == self.key else Handle(session, self.name)
        """None if another replica than the session's has prepared it."""
        if self.handle is None:
            session.note_unknown()
        self.lanes = Lanes(session, self.name)

    def release(self) -> None:
        self.lanes.close()
        if self.handle:
            self.handle.release()


@dataclass(frozen=True)
class Recipe:
    model: Model
    half: bool
    priority: Priority

    def prepare(
        self, connection: Connection, session: str, interrupted: bool, key: str = ""
    ) -> pb.PrepareResponse:
        """A key that the service knows saves the upload."""

        def call(key: str = "", model: pb.Model | None = None) -> pb.PrepareResponse:
            request = pb.PrepareRequest(
                session=session,
                model=model,
                half=self.half,
                priority=self.priority,
                key=key,
                portable=True,
                interrupted=interrupted,
            )
            with connection.calling():
                response: pb.PrepareResponse = connection.stub.Prepare(request)
            return response

        if key:
            with suppress(UnknownName):
                return call(key)
        return call(model=wire.encode_model(self.model))

    def upload(self) -> pb.Upload:
        return pb.Upload(model=wire.encode_model(self.model), half=self.half)


def session_for_models(session: Session) -> str:
    """Once calls are spread, a handle would be of no use, and hard to release."""
    return "" if session.is_spread else session.name
