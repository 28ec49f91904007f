"""How a failure reaches a client."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import grpc

from nndriver.errors import DriverError, ErrorStatus, as_driver_error
from nndriver.transport import wire
from nndriver.v1 import driver_pb2 as pb

_log = logging.getLogger(__name__)


def failure_of(cause: Exception) -> pb.Failure:
    if isinstance(cause, DriverError):
        _log.debug("a call failed with %s: %s", cause.status.name, cause.message)
    else:
        _log.error("a call failed", exc_info=cause)
    return wire.encode_failure(as_driver_error(cause))


def abort(
    context: grpc.ServicerContext, cause: Exception, code: grpc.StatusCode | None = None
) -> NoReturn:
    failure = failure_of(cause)
    unknown = ((wire.UNKNOWN_KEY, "1"),) * failure.unknown
    context.set_trailing_metadata(((wire.STATUS_KEY, failure.status), *unknown))
    context.abort(code or wire.GRPC_CODES[ErrorStatus[failure.status]], failure.message)


@contextmanager
def reported(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Exception as cause:
        abort(context, cause)
