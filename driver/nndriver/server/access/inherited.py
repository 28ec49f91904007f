"""Lets gRPC accept connections from a listening socket that another process owns.

A socket that outlives its workers queues connections while they restart. Python's gRPC cannot be
given one, so it binds a placeholder, and `dup2` then puts the real socket under that descriptor.
Its `accept` calls go to the real socket from then on, but epoll still watches the placeholder. So
the socket's owner calls `wake` for each new connection, and has no part in it after that.
"""

import os
import secrets
import socket
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress

from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.access.local_socket import LocalSocket


class InheritedListeners:
    """The listening sockets that a worker was given: for gRPC, shared memory, HTTP and Frigate."""

    def __init__(
        self,
        descriptors: Sequence[int],
        local: LocalSocket | None = None,
        http: Sequence[socket.socket] = (),
        frigate: Sequence[socket.socket] = (),
    ) -> None:
        """It takes over the descriptors."""
        self._descriptors, self.local, self.http = descriptors, local, http
        self.frigate = frigate
        self.placeholders: dict[int, socket.socket] = {}
        """For each socket in turn, by the descriptor that gRPC uses."""

    def attach(self, add_port: Callable[[str], int]) -> None:
        """Call it before the server starts, with the server's method that adds a port."""
        for descriptor in self._descriptors:
            name = f"nndriver-wake-{secrets.token_hex(16)}"
            add_port(f"unix-abstract:{name}")
            used_by_grpc, placeholder = _find_socket(b"\0" + name.encode())
            self.placeholders[used_by_grpc] = placeholder
            os.dup2(descriptor, used_by_grpc, inheritable=False)
            os.close(descriptor)

    def detach(self) -> None:
        """Call it before the server stops, or gRPC shuts the sockets down for every process."""
        for used_by_grpc, placeholder in self.placeholders.items():
            with placeholder:
                # Anyone on this host can connect to an abstract name, and must not be served.
                with suppress(OSError):
                    placeholder.shutdown(socket.SHUT_RD)
                close_waiting_connections(placeholder)
                os.dup2(placeholder.fileno(), used_by_grpc, inheritable=False)
        self.placeholders = {}


def wake(placeholder: socket.socket) -> None:
    """Makes the placeholder's gRPC server accept all that waits on the real socket."""
    close_waiting_connections(placeholder)
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(placeholder.getsockname())


def close_waiting_connections(listener: socket.socket) -> None:
    """Empties the backlog of a non-blocking listening socket."""
    with suppress(OSError):
        while True:
            listener.accept()[0].close()


def _find_socket(name: bytes) -> tuple[int, socket.socket]:
    """The descriptor in this process that is bound to `name`, and a duplicate of it."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):  # Other threads close theirs meanwhile.
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as duplicate:
                    if duplicate.getsockname() == name:
                        return descriptor, socket.socket(fileno=duplicate.detach())
    raise DriverError(ErrorStatus.GENERAL_FAILURE, "cannot find the socket that gRPC listens on")
