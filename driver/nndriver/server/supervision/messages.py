"""What a supervisor and a worker tell each other, as JSON. The order here is theirs."""

from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import TypeVar

from cattrs.preconf.json import make_converter

from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.monitoring.logs import LogFormat
from nndriver.server.monitoring.watch import Verdicts
from nndriver.server.settings import Settings
from nndriver.transport.address import Address

_Message = TypeVar("_Message")

_json = make_converter()
_FAILURE = b"!"


@dataclass(frozen=True)
class Order:
    settings: Settings
    compute: str | None
    by_cost: bool
    fp16_enabled: bool
    concurrent_runs: int | None
    log_format: LogFormat
    verbose: bool
    is_metered: bool
    number: int = 0
    is_restart: bool = False
    verdicts: Verdicts = field(default_factory=Verdicts)


@dataclass(frozen=True)
class Started:
    devices: dict[str, str]
    """By backend."""
    peers: int
    """How many devices like its own the machine has."""


@dataclass(frozen=True)
class Post:
    address: Address
    workers: int


@dataclass(frozen=True)
class Listening:
    address: Address


@dataclass(frozen=True)
class Ready:
    """The supervisor sends it back once the worker may log."""


@dataclass(frozen=True)
class _Failure:
    status: ErrorStatus
    message: str


def send(link: Connection, message: object) -> None:
    if isinstance(message, DriverError):
        link.send_bytes(_FAILURE + _json.dumps(_Failure(message.status, message.message)).encode())
    else:
        link.send_bytes(_json.dumps(message).encode())


def receive(link: Connection, kind: type[_Message]) -> _Message:
    """Raises the error that the other side sent in its place, or EOFError."""
    content = link.recv_bytes()
    if content.startswith(_FAILURE):
        failure = _json.loads(content[len(_FAILURE) :], _Failure)
        raise DriverError(failure.status, failure.message)
    return _json.loads(content, kind)
