"""The one exception that the driver raises, and the HAL's statuses."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


class ErrorStatus(IntEnum):
    """The HAL's ErrorStatus. TRANSIENT says that a retry soon may work."""

    NONE = 0
    DEVICE_UNAVAILABLE = 1
    GENERAL_FAILURE = 2
    OUTPUT_INSUFFICIENT_SIZE = 3
    INVALID_ARGUMENT = 4
    MISSED_DEADLINE_TRANSIENT = 5
    MISSED_DEADLINE_PERSISTENT = 6
    RESOURCE_EXHAUSTED_TRANSIENT = 7
    RESOURCE_EXHAUSTED_PERSISTENT = 8


class DriverError(Exception):
    """A failure, with the HAL's status and a message that names the cause."""

    def __init__(self, status: ErrorStatus, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class UnknownName(DriverError):
    """A session, handle or key that this worker does not have. Nothing has run."""


class OverLimit(DriverError):
    """Past one of `nndriver.limits`. No other backend and no other way would change that."""


class OverMemoryLimit(OverLimit):
    """Past `memory_bytes`. Freeing something else may make room."""


def missed_deadline() -> DriverError:
    return DriverError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, "the deadline has passed")


def invalid(message: str) -> DriverError:
    return DriverError(ErrorStatus.INVALID_ARGUMENT, message)


def require(condition: object, message: str) -> None:
    if not condition:
        raise invalid(message)


class located:
    """Starts the message of a DriverError raised inside with where it happened.

    A class, since validation enters thousands of these and a generator costs four times as much.
    """

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, DriverError):
            again = type(error) if isinstance(error, UnknownName | OverLimit) else DriverError
            raise again(error.status, f"{self._place}: {error.message}") from error.__cause__


@contextmanager
def only_driver_errors() -> Iterator[None]:
    try:
        yield
    except DriverError:
        raise
    except Exception as error:
        raise as_driver_error(error) from error


def as_driver_error(error: Exception) -> DriverError:
    """Gives a status to whatever a backend or a library raised."""
    if isinstance(error, DriverError):
        return error
    if isinstance(error, MemoryError):
        return DriverError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, f"out of memory: {error}")
    if isinstance(error, RecursionError):
        return DriverError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, "it is nested too deeply")
    return DriverError(ErrorStatus.GENERAL_FAILURE, f"{type(error).__name__}: {error}")


def detached(cause: Exception) -> DriverError:
    """For an error that is stored. Its frames would keep models and tensors alive in a cycle."""
    error = as_driver_error(cause)
    if error is not cause:
        error.add_note("".join(traceback.format_exception(cause)))
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
