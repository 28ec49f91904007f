"""Where a service listens."""

import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

from nndriver.errors import require

DEFAULT_ADDRESS = "127.0.0.1:50051"
LOCAL_PREFIX, LOCAL_SUFFIX = "@nndriver-", ".shm"
"""The two forms of the name of the socket for shared memory."""
_MAX_SOCKET_PATH_BYTES = 107


@dataclass(frozen=True)
class Address:
    socket_path: Path | None = None
    host: str = ""
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:"):
            path = text.removeprefix("unix:").removeprefix("//")
            require(
                0 < len(path.encode()) <= _MAX_SOCKET_PATH_BYTES,
                f"{text}: a socket's path must have 1 to {_MAX_SOCKET_PATH_BYTES} bytes",
            )
            return cls(socket_path=Path(path))
        host, _, port = text.rpartition(":")
        require(
            host and port.isdecimal() and int(port) < 2**16,
            f"{text!r} is not an address: expected unix:PATH or HOST:PORT",
        )
        return cls(host=host, port=int(port))

    @property
    def endpoint(self) -> tuple[str, int]:
        """The host and port, as sockets take them."""
        return self.host.strip("[]"), self.port

    @property
    def family(self) -> socket.AddressFamily:
        """Of a host."""
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_local(self) -> bool:
        if self.socket_path is not None or self.host == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.endpoint[0]).is_loopback
        except ValueError:
            return False

    def local_socket(self, name: str) -> str | None:
        """Where to send memory. A service can point only beside itself, and only on this host."""
        if name == LOCAL_SUFFIX and self.socket_path:
            return f"{self.socket_path}{name}"
        return "\0" + name[1:] if name.startswith(LOCAL_PREFIX) and self.is_local else None

    def __str__(self) -> str:
        return f"unix:{self.socket_path}" if self.socket_path else f"{self.host}:{self.port}"
