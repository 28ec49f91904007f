"""What a transport does, and the errors by which it says that the service has gone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from nndriver.errors import DriverError, ErrorStatus
from nndriver.model.content import SealedBytes
from nndriver.model.types import Array
from nndriver.transport import wire
from nndriver.v1 import driver_pb2 as pb

RESPONSE_TYPES = {
    method.name: GetMessageClass(method.output_type)
    for method in pb.DESCRIPTOR.services_by_name["Driver"].methods
}

Fields = dict[str, Any]
"""Those of an ExecuteRequest, apart from its tensors."""
Arrays = Sequence[Array | None]


class Lost(DriverError):
    """The service, or this client's session in it, has gone. The call has not begun."""


class CutOff(Lost):
    """It went during the call, which may have begun."""


def lost(address: object, details: str, kind: type[Lost] = CutOff) -> Lost:
    return kind(ErrorStatus.DEVICE_UNAVAILABLE, f"the call to {address} failed: {details}")


Outcome = tuple[pb.ExecuteResponse, list[Array]]
"""The outputs are the caller's own. With none, the response says why."""


class Transport(ABC):
    """It sends each call once. The service's refusal is a DriverError, and no answer is Lost."""

    @abstractmethod
    def call(self, method: str, request: Message, attachment: SealedBytes | None = None) -> Any:
        """Any call of `driver.proto` that takes one message and gives one."""

    @abstractmethod
    def execute(self, fields: Fields, inputs: Arrays, output_bytes: int) -> Outcome:
        """Execute, with the tensors moved the best way. `output_bytes` is only an estimate."""

    @abstractmethod
    def start(self, fields: Fields, inputs: Arrays, output_bytes: int) -> Future[Outcome]:
        """Like `execute`, but it returns at once. Cancelling the future cancels the run."""

    def send(self, fields: Fields, inputs: Arrays, output_bytes: int) -> Callable[[], Outcome]:
        """Like `start`, for a caller that will wait: it gives the function that does so."""
        return self.start(fields, inputs, output_bytes).result


def call_message(method: str, request: Message, attachment: SealedBytes | None) -> pb.Call:
    size = None if attachment is None else len(attachment)
    return pb.Call(method=method, request=request.SerializeToString(), attachment_size=size)


def checked(response: Any) -> Any:
    """For a message that carries its failure inside."""
    if response.HasField("failure"):
        raise wire.decode_failure(response.failure)
    return response
