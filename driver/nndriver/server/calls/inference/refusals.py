"""Failures for which clients of the protocol expect a code that no status of the HAL has."""

from nndriver.errors import DriverError, ErrorStatus


class Refusal(DriverError):
    """Each transport has its own code for each kind."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorStatus.INVALID_ARGUMENT, message)


class NotFound(Refusal):
    """An unknown model, version or region."""


class Unimplemented(Refusal):
    """A part of the protocol that this service does not offer."""


class AlreadyExists(Refusal):
    """The name of a region is taken."""


class Forbidden(Refusal):
    """A call that only this host may make."""


def at_tensor(error: DriverError, kind: str, name: str) -> DriverError:
    """Starts its message with the tensor that it is about, and keeps its type."""
    error.message = f"{kind} {name!r}: {error.message}"
    return error
