"""The JSON messages between a supervisor and a child, in the order in which they are sent."""

import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import TypeVar

from cattrs.preconf.json import make_converter

from nndriver.errors import DriverError, ErrorStatus
from nndriver.limits import Limits
from nndriver.server.access.tokens import Access
from nndriver.server.monitoring.logs import LogFormat
from nndriver.server.monitoring.watch import Verdicts
from nndriver.server.settings import Settings
from nndriver.transport.address import Address

_Message = TypeVar("_Message")

_json = make_converter()
_FAILURE = b"!"


@dataclass(frozen=True)
class WorkerConfig:
    """To a new worker: the options of the service, and what earlier workers' exits showed."""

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
    """From a worker whose backends have started."""

    devices: dict[str, str]
    """The hardware, by backend."""
    peers: int
    """How many devices like its own the machine has."""
    has_gpu: bool


@dataclass(frozen=True)
class Assignment:
    """To a worker: its part. Sockets follow it: gRPC's, the local one, HTTP's and Frigate's."""

    address: Address
    workers: int
    listeners: int
    """How many sockets gRPC has."""
    local_socket: str
    """The name of the socket for shared memory."""
    http_listeners: int = 0
    frigate_listeners: int = 0
    front_secret: str = field(default="", repr=False)
    """Set if fronts take the network's connections. They prove themselves with it."""


@dataclass(frozen=True)
class FrontConfig:
    """To a new front. gRPC's listening sockets follow it."""

    number: int
    listeners: int
    has_http: bool
    local_socket: str
    """The path of its worker's socket for shared memory."""
    secret: str = field(repr=False)
    access: Access
    limits: Limits
    log_format: LogFormat
    verbose: bool


@dataclass(frozen=True)
class Listening:
    """From a child that can accept connections. A placeholder for each socket follows it."""


@dataclass(frozen=True)
class Ready:
    """From a worker that has loaded its named models. It is sent to a child once that may log."""


@dataclass(frozen=True)
class Heartbeat:
    """From a front that listens, again and again."""

    sockets: int
    """Its connections, plus a few that every front has."""
    is_draining: bool


@dataclass(frozen=True)
class Draining:
    """From a worker that was told to stop: it finishes its calls, and accepts no connections."""


@dataclass(frozen=True)
class _Failure:
    status: ErrorStatus
    message: str


def send(link: Connection, message: object, sockets: Iterable[socket.socket] = ()) -> None:
    if isinstance(message, DriverError):
        link.send_bytes(_FAILURE + _json.dumps(_Failure(message.status, message.message)).encode())
    else:
        link.send_bytes(_json.dumps(message).encode())
    for each in sockets:
        send_handle(link, each.fileno(), 0)  # Only Windows needs the process's id.


def receive(link: Connection, kind: type[_Message]) -> _Message:
    """Raises the error that the other side sent in its place, or EOFError."""
    content = link.recv_bytes()
    if content.startswith(_FAILURE):
        failure = _json.loads(content[len(_FAILURE) :], _Failure)
        raise DriverError(failure.status, failure.message)
    return _json.loads(content, kind)


def receive_descriptor(link: Connection) -> int:
    """The next of the sockets that followed the last message."""
    descriptor = recv_handle(link)
    os.set_inheritable(descriptor, False)
    return descriptor
