"""The HTTP status and body of a failure."""

from collections.abc import Mapping
from http import HTTPStatus

import rapidjson
from aiohttp import web

from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.calls.inference.refusals import Forbidden, NotFound, Unimplemented
from nndriver.server.frontends.failures import failure_of

_STATUSES = {
    ErrorStatus.DEVICE_UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    ErrorStatus.GENERAL_FAILURE: HTTPStatus.INTERNAL_SERVER_ERROR,
    ErrorStatus.OUTPUT_INSUFFICIENT_SIZE: HTTPStatus.BAD_REQUEST,
    ErrorStatus.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    ErrorStatus.MISSED_DEADLINE_TRANSIENT: HTTPStatus.SERVICE_UNAVAILABLE,
    ErrorStatus.MISSED_DEADLINE_PERSISTENT: HTTPStatus.GATEWAY_TIMEOUT,
    ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT: HTTPStatus.SERVICE_UNAVAILABLE,
    ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
}


class HttpError(DriverError):
    """A refusal for which HTTP has a status of its own."""

    def __init__(
        self, code: HTTPStatus, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(ErrorStatus.INVALID_ARGUMENT, message)
        self.code, self.headers = code, headers


def error_response(cause: Exception) -> web.Response:
    failure = failure_of(cause)
    code, headers = _STATUSES[ErrorStatus[failure.status]], None
    if isinstance(cause, HttpError):
        code, headers = cause.code, cause.headers
    elif isinstance(cause, Forbidden):
        code = HTTPStatus.FORBIDDEN
    elif isinstance(cause, NotFound):
        code = HTTPStatus.NOT_FOUND
    elif isinstance(cause, Unimplemented):
        code = HTTPStatus.NOT_IMPLEMENTED
    body = rapidjson.dumps({"error": failure.message}).encode()
    return web.Response(body=body, status=code, headers=headers, content_type="application/json")
