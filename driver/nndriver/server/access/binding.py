"""Binds a service's address, and refuses one that another service holds."""

import errno
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import grpc

from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.server.access import tls
from nndriver.server.access.accept_queues import choose_by_source_port
from nndriver.server.access.inherited import InheritedListeners
from nndriver.server.access.socket_files import PRIVATE, SocketPermissions, creating_privately
from nndriver.server.access.tokens import Access
from nndriver.transport.address import Address

BACKLOG = 2**16  # Linux lowers it to net.core.somaxconn.
_WILDCARDS = ("0.0.0.0", "::")
_NO_SUCH_INTERFACE = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def cannot_listen(address: Address, why: str = "it is in use, or not yours to use") -> DriverError:
    return DriverError(ErrorStatus.DEVICE_UNAVAILABLE, f"cannot listen on {address}: {why}")


def bind_server(
    server: grpc.Server | grpc.aio.Server,
    address: Address,
    access: Access,
    inherited: InheritedListeners | None = None,
) -> Address:
    """Has a gRPC server listen, on `inherited` sockets if any. Gives the address with its port."""

    def add_port(target: str) -> int:
        if credentials := tls.credentials(access):  # gRPC takes each for only one port.
            return server.add_secure_port(target, credentials)
        return server.add_insecure_port(target)

    if inherited:
        inherited.attach(add_port)
        return address
    with _binding(address, access.socket):
        return replace(address, port=add_port(str(address)))


def bind_privately(server: grpc.aio.Server) -> str:
    """Has a worker's server listen for its fronts, and gives the target for their channels."""
    target = f"unix-abstract:nndriver-worker-{secrets.token_hex(16)}"
    server.add_insecure_port(target)
    return target


@contextmanager
def _binding(address: Address, permissions: SocketPermissions) -> Iterator[None]:
    """Wraps a bind. A Unix socket replaces only a stale one, and is never more open than asked."""
    try:
        if address.socket_path:
            _remove_if_stale(address, address.socket_path)
        with creating_privately():
            yield
    except (RuntimeError, OSError):
        raise cannot_listen(address) from None
    try:
        if address.socket_path:
            permissions.apply(address.socket_path)
    except OSError as error:
        why = f"cannot give it that group or mode ({error.strerror}); is this user in the group?"
        raise cannot_listen(address, why) from None


@contextmanager
def listening(
    address: Address, permissions: SocketPermissions = PRIVATE, queues: int = 1
) -> Iterator[list[socket.socket]]:
    """Non-blocking listening sockets: one, or one for each address that a host's name has.

    With several `queues` a port gets that many sockets, among which Linux divides connections.
    """
    with ExitStack() as cleanup:
        with _binding(address, permissions):
            if address.socket_path:
                listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(str(address.socket_path))
                cleanup.callback(address.socket_path.absolute().unlink, missing_ok=True)
                listeners = [listener]
            else:
                listeners = [cleanup.enter_context(each) for each in _bind_port(address)]
                if listeners and queues > 1:
                    # The plain bind has shown that no other service holds the port.
                    address = replace(address, port=listeners[0].getsockname()[1])
                    cleanup.close()
                    shared = (x for _ in range(queues) for x in _bind_port(address, is_shared=True))
                    listeners = [cleanup.enter_context(each) for each in shared]
            if not listeners:
                raise cannot_listen(address)
            for listener in listeners:
                listener.listen(BACKLOG)
                listener.setblocking(False)
            if queues > 1 and not address.socket_path:
                for listener in listeners[: len(listeners) // queues]:  # One for each address.
                    choose_by_source_port(listener, queues)
        yield listeners


def _bind_port(address: Address, is_shared: bool = False) -> Iterator[socket.socket]:
    """As gRPC does: a wildcard takes both IP versions, and a name those that the machine has."""
    host, port = address.endpoint
    is_dual = host in _WILDCARDS and socket.has_dualstack_ipv6()
    if host in _WILDCARDS:
        host = "::" if is_dual else "0.0.0.0"
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, (ip, _, *scope) in dict.fromkeys(found):
        try:
            listener = socket.create_server(
                (ip, port, *scope), family=family, dualstack_ipv6=is_dual, reuse_port=is_shared
            )
        except OSError as error:
            if error.errno in _NO_SUCH_INTERFACE:
                continue
            raise
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        port = listener.getsockname()[1]
        yield listener


def _remove_if_stale(address: Address, path: Path) -> None:
    """gRPC would unlink a socket that is in its way, even a live one."""
    require(path.parent.is_dir(), f"cannot listen on {path}: its folder does not exist")
    require(path.is_socket() or not path.exists(), f"cannot listen on {path}: a file is there")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) in (0, errno.EAGAIN):  # The latter is a full backlog.
            raise cannot_listen(address, "a service already does")
    path.unlink(missing_ok=True)
