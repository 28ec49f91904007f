"""Binds the socket on which clients of this host share memory with a worker. See `local.proto`."""

import errno
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from nndriver.server.access.socket_files import SocketPermissions, creating_privately
from nndriver.transport.address import LOCAL_PREFIX, LOCAL_SUFFIX, Address


class LocalSocket(NamedTuple):
    listener: socket.socket
    name: str
    """As clients are told it: `Address.local_socket` turns it into a path."""


@contextmanager
def listening_locally(
    address: Address, is_later_worker: bool, permissions: SocketPermissions
) -> Iterator[LocalSocket]:
    """A service's first worker gets a name that follows from its address. Others get random ones.

    Beside a Unix socket it is a file, which reaches containers that share the folder.
    """
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        file = address.socket_path and Path(f"{address.socket_path}{LOCAL_SUFFIX}")
        if file and not is_later_worker and _bind_file(listener, file, permissions):
            cleanup.callback(file.absolute().unlink, missing_ok=True)
            name = LOCAL_SUFFIX
        else:
            name = f"{LOCAL_PREFIX}{address}"
            if file or is_later_worker or not _bind_abstract(listener, name):
                name = LOCAL_PREFIX + secrets.token_hex(16)
                _bind_abstract(listener, name)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        yield LocalSocket(listener, name)


def _bind_file(listener: socket.socket, path: Path, permissions: SocketPermissions) -> bool:
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # A service that was killed left it.
        with creating_privately():
            listener.bind(str(path))
    except OSError:
        return False
    with suppress(OSError):  # It stays private, and other users' clients use gRPC.
        permissions.apply(path)
    return True


def _bind_abstract(listener: socket.socket, name: str) -> bool:
    try:
        listener.bind("\0" + name[1:])
    except OSError:
        return False
    return True
