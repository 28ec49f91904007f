"""Failures for which clients of the protocol expect a gRPC code that no status of the HAL has."""

from typing import NoReturn

import grpc

from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.frontends import failures


class Refusal(DriverError):
    code: grpc.StatusCode

    def __init__(self, message: str) -> None:
        super().__init__(ErrorStatus.INVALID_ARGUMENT, message)


class NotFound(Refusal):
    code = grpc.StatusCode.NOT_FOUND


class Unimplemented(Refusal):
    code = grpc.StatusCode.UNIMPLEMENTED


async def abort(context: failures.Context, cause: Exception) -> NoReturn:
    await failures.abort(context, cause, cause.code if isinstance(cause, Refusal) else None)
