"""Failures that are both a DriverError and what a script written for LiteRT catches."""

from collections.abc import Iterator
from contextlib import contextmanager

from nndriver.errors import DriverError, ErrorStatus


class DriverValueError(DriverError, ValueError):
    """Raised where LiteRT raises ValueError."""


class DriverRuntimeError(DriverError, RuntimeError):
    """Raised where LiteRT raises RuntimeError."""


def value_error(message: str) -> DriverError:
    return DriverValueError(ErrorStatus.INVALID_ARGUMENT, message)


def runtime_error(message: str) -> DriverError:
    return DriverRuntimeError(ErrorStatus.INVALID_ARGUMENT, message)


@contextmanager
def raised_as(kind: type[DriverError]) -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        raise kind(error.status, error.message) from error.__cause__
