"""Takes an address without taking it from anybody."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.transport.address import Address


def cannot_listen(address: Address, why: str = "it is in use, or not yours to use") -> DriverError:
    return DriverError(ErrorStatus.DEVICE_UNAVAILABLE, f"cannot listen on {address}: {why}")


def check_is_free(address: Address) -> None:
    """gRPC unlinks a socket that is in its way, even a live one, and may share a port."""
    path = address.socket_path
    if path is None:
        try:
            return socket.create_server(address.endpoint, family=address.family).close()
        except OSError:
            raise cannot_listen(address) from None
    require(path.parent.is_dir(), f"cannot listen on {path}: its folder does not exist")
    require(path.is_socket() or not path.exists(), f"cannot listen on {path}: a file is there")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise cannot_listen(address, "a service already does")


@contextmanager
def listening_privately(address: Address) -> Iterator[None]:
    """Around a bind. A socket is private to its owner from its first moment."""
    umask = os.umask(0o177)
    try:
        if address.socket_path:
            check_is_free(address)
            address.socket_path.unlink(missing_ok=True)
        yield
    except (RuntimeError, OSError):
        raise cannot_listen(address) from None
    finally:
        os.umask(umask)
