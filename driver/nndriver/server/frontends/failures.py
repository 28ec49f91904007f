"""How a failure reaches a client."""

import logging
from typing import Any, NoReturn

import grpc

from nndriver.errors import DriverError, ErrorStatus, as_driver_error
from nndriver.transport import wire
from nndriver.v1 import driver_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]

_log = logging.getLogger(__name__)


def failure_of(cause: Exception) -> pb.Failure:
    if isinstance(cause, DriverError):
        _log.debug("a call failed with %s: %s", cause.status.name, cause.message)
        for trace in getattr(cause, "__notes__", ()):  # Of an error that nothing expected.
            _log.debug("%s", trace)
    else:
        _log.error("a call failed", exc_info=cause)
    failure = wire.encode_failure(as_driver_error(cause))
    cause.__traceback__ = None  # Its frames refer to it: a cycle that keeps the call's memory.
    return failure


async def abort(
    context: Context, cause: Exception, code: grpc.StatusCode | None = None
) -> NoReturn:
    failure = failure_of(cause)
    unknown = ((wire.UNKNOWN_KEY, "1"),) * failure.unknown
    await context.abort(
        code or wire.GRPC_CODES[ErrorStatus[failure.status]],
        failure.message,
        ((wire.STATUS_KEY, failure.status), *unknown),
    )
