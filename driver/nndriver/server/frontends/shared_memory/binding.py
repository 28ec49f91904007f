"""A slot's message once its names have been looked up, so that a repeat needs no parsing."""

from abc import ABC, abstractmethod
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from nndriver.engine.request import Request
from nndriver.errors import invalid
from nndriver.interface import Preference
from nndriver.server.calls.execution import Execution, timeout_of
from nndriver.v1 import driver_pb2 as pb

_Parsed = TypeVar("_Parsed", bound=Message)


class Binding(ABC):
    """Any thread may use it, but only one at a time."""

    may_spin = True
    may_request_early = False
    """Whether a repeat's request can be made before the repeat has been posted."""

    @property
    def is_current(self) -> bool:
        """False once the same message must be bound again."""
        return True

    @abstractmethod
    def request(self) -> Request: ...

    @abstractmethod
    def response(self, request: Request) -> Message:
        """Or raises the request's error. The same object says that the answer has not changed."""


class ExecuteBinding(Binding):
    def __init__(self, execution: Execution, message: pb.ExecuteRequest) -> None:
        self._execution = execution
        self._timeout, self._contents = timeout_of(message), message.contents
        self.may_spin = execution.owner.preference != Preference.LOW_POWER
        self.may_request_early = self._timeout is None

    def request(self) -> Request:
        return self._execution.request(self._timeout, self._contents)

    def response(self, request: Request) -> Message:
        return self._execution.response(request)


def parse(kind: type[_Parsed], content: bytes) -> _Parsed:
    try:
        return kind.FromString(content)
    except DecodeError:
        raise invalid(f"it is no {kind.DESCRIPTOR.name}") from None
