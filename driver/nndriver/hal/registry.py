"""Service names: a file for each, which holds the address and is locked while the service lives."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import platformdirs

from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.transport.address import Address

_SUFFIX = ".service"
_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


def _folder() -> Path:
    default = platformdirs.user_state_path("nndriver") / "services"
    return Path(os.environ.get("NNDRIVER_SERVICE_DIR") or default).absolute()


def _entry(name: str) -> Path:
    require(
        isinstance(name, str) and _NAME.fullmatch(name),
        f"{name!r} is not a service name: expected up to 64 letters, digits, '_', '.' and '-'",
    )
    return _folder() / (name + _SUFFIX)


def own_socket(name: str) -> str:
    """The default address of a named service: a socket beside its registration."""
    return f"unix:{_entry(name).with_suffix('.sock')}"


def address_of(name: str) -> str | None:
    """The address of the service with this name, or None if it is not running."""
    try:
        with _entry(name).open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return os.fsdecode(file.read()) or None
    except OSError:
        pass
    return None


def running_services() -> dict[str, str]:
    """Addresses by name."""
    names = (path.name.removesuffix(_SUFFIX) for path in _folder().glob(f"*{_SUFFIX}"))
    return {name: at for name in names if _NAME.fullmatch(name) and (at := address_of(name))}


def listServices() -> list[str]:
    """The names of this user's running services, in alphabetical order."""
    return sorted(running_services())


class Registration:
    """Reserves a service name with a file lock, which the kernel frees when the process ends."""

    def __init__(self, name: str) -> None:
        self._name, path = name, _entry(name)
        with self._reporting():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = open(  # noqa: SIM115
                path, "ab", buffering=0, opener=lambda at, flags: os.open(at, flags, 0o600)
            )
            try:
                os.lockf(self._file.fileno(), os.F_TLOCK, 0)
            except (BlockingIOError, PermissionError):
                self._file.close()
                raise self._error("another service has it") from None
            self._file.truncate(0)

    def publish(self, address: Address) -> None:
        with self._reporting():
            if address.socket_path is not None:  # Clients have other working directories.
                address = Address(address.socket_path.absolute())
            self._file.write(os.fsencode(str(address)))

    def withdraw(self) -> None:
        """Hides the address while the service drains. The name stays reserved."""
        with suppress(OSError):
            self._file.truncate(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def _error(self, cause: str) -> DriverError:
        message = f"cannot take the service name {self._name}: {cause}"
        return DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._error(str(error)) from None
