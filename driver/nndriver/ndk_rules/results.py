"""The result codes of NeuralNetworks.h, raised and not returned."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from nndriver.errors import DriverError, ErrorStatus


class ResultCode(IntEnum):
    """Those that can occur here."""

    BAD_DATA = 4
    OP_FAILED = 5
    BAD_STATE = 6
    OUTPUT_INSUFFICIENT_SIZE = 8
    UNAVAILABLE_DEVICE = 9
    MISSED_DEADLINE_TRANSIENT = 10
    MISSED_DEADLINE_PERSISTENT = 11
    RESOURCE_EXHAUSTED_TRANSIENT = 12
    RESOURCE_EXHAUSTED_PERSISTENT = 13


_RENAMED = {
    ErrorStatus.DEVICE_UNAVAILABLE: ResultCode.UNAVAILABLE_DEVICE,
    ErrorStatus.GENERAL_FAILURE: ResultCode.OP_FAILED,
    ErrorStatus.INVALID_ARGUMENT: ResultCode.BAD_DATA,
}


class NeuralNetworksError(DriverError):
    def __init__(self, status: ErrorStatus, message: str) -> None:
        super().__init__(status, message)
        self.code = _RENAMED.get(status) or ResultCode[status.name]


def require_state(condition: object, message: str) -> None:
    if not condition:
        error = NeuralNetworksError(ErrorStatus.INVALID_ARGUMENT, message)
        error.code = ResultCode.BAD_STATE
        raise error


@contextmanager
def with_result_code() -> Iterator[None]:
    try:
        yield
    except NeuralNetworksError:
        raise
    except DriverError as error:
        raise NeuralNetworksError(error.status, error.message) from None
