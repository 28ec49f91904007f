"""What a failed call means to a client: the service's own answer, or no answer at all."""

from collections.abc import Sequence
from typing import cast

import grpc

from nndriver.errors import DriverError, ErrorStatus, UnknownName, invalid
from nndriver.transport import wire
from nndriver.transport.secrets import TOKEN_VARIABLE

_STATUSES = {code: status for status, code in reversed(wire.GRPC_CODES.items())}
_CUT_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
# These are what a stream that a proxy resets or truncates becomes, unless gRPC's Python layer says
# that it failed on the message itself, which it would do again.
_VAGUE_CODES = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
_FAULTS_OF_A_MESSAGE = ("Exception ", "Failed to serialize")
_NEVER_SENT = "failed to connect to all addresses"


class Lost(DriverError):
    """The service, or this client's session in it, has gone."""


class CutOff(Lost):
    """It went during a call, which may have begun."""


def error_of(call: grpc.Call, address: object) -> DriverError:
    code, details = call.code(), call.details() or ""
    trailers = dict(cast(Sequence[tuple[str, str]], call.trailing_metadata() or ()))
    if status := trailers.get(wire.STATUS_KEY):
        kind = UnknownName if wire.UNKNOWN_KEY in trailers else DriverError
        return kind(ErrorStatus[status], details)
    if code is grpc.StatusCode.UNAUTHENTICATED:
        return invalid(f"{address} refused this client: {details}; see token or {TOKEN_VARIABLE}")
    message = f"the call to {address} failed: {details}"
    if (
        code in _CUT_CODES
        or (code in _VAGUE_CODES and not details.startswith(_FAULTS_OF_A_MESSAGE))
        or "RST_STREAM" in details
    ):
        loss = Lost if details.startswith(_NEVER_SENT) else CutOff
        return loss(ErrorStatus.DEVICE_UNAVAILABLE, message)
    return DriverError(_STATUSES.get(code, ErrorStatus.GENERAL_FAILURE), message)
