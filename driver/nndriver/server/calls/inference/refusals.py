"""Failures for which clients of the protocol expect a code that no status of the HAL has."""

from nndriver.errors import DriverError, ErrorStatus


class Refusal(DriverError):
    """Each transport has its own code for each kind."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorStatus.INVALID_ARGUMENT, message)


class NotFound(Refusal):
    """An unknown model or version."""


class Unimplemented(Refusal):
    """A part of the protocol that this service does not offer."""
