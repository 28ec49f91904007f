"""Who may call a service, and the check of a bearer token. TLS is in `tls`."""

import codecs
import hashlib
import hmac
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from nndriver.errors import require
from nndriver.server.access.socket_files import PRIVATE, SocketPermissions
from nndriver.server.monitoring import metrics
from nndriver.transport.secrets import TOKEN_VARIABLE, read_secret

FRONT_KEY = "nndriver-front"
_MAX_TOKEN_LENGTH = 4096  # Metadata of 8 KiB is the most that gRPC is sure to take.
_OPEN_METHODS = (
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
)


@dataclass(frozen=True)
class Access:
    """It says where the secrets are, and holds none."""

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token_file: Path | None = None
    token_in_environment: bool = False
    socket: SocketPermissions = PRIVATE

    @property
    def has_token(self) -> bool:
        return self.token_file is not None or self.token_in_environment


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access) -> None:
        self._digest = _digest(_read_token(access))

    def accepts(self, token: str) -> bool:
        return hmac.compare_digest(_digest(token.strip()), self._digest)

    async def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        if details.method in _OPEN_METHODS:
            return await continuation(details)
        given = next((v for key, v in details.invocation_metadata if key == "authorization"), "")
        scheme, _, token = given.partition(" ")
        has_token = scheme.lower() == "bearer"
        if has_token and self.accepts(token):
            return await continuation(details)
        metrics.count_refusal("access")
        return _WRONG_TOKEN if has_token else _NO_TOKEN


class FrontCheck(grpc.aio.ServerInterceptor):
    """Lets only fronts call a worker's private socket, whose name anyone on the host can see."""

    def __init__(self, secret: str) -> None:
        self._digest = _digest(secret)

    async def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        given = next((v for key, v in details.invocation_metadata if key == FRONT_KEY), "")
        is_front = hmac.compare_digest(_digest(given), self._digest)
        return await continuation(details) if is_front else _NO_FRONT


def _digest(token: str) -> bytes:
    """Of one length, so that the time of a comparison does not tell the token's."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _refusing(message: str) -> Any:
    """As a stream, whatever the method: gRPC then reads no request first."""

    async def refuse(requests: object, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


_NO_TOKEN = _refusing("the service needs a token, as the metadata authorization: Bearer TOKEN")
_NO_FRONT = _refusing("this socket is only for the service's own processes")
_WRONG_TOKEN = _refusing("the token is wrong")


def _read_token(access: Access) -> str:
    if access.token_file is None:
        source, token = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE, "")
    else:
        # Not by its path, which may be the token itself, given by mistake.
        source, content = "--token-file", read_secret(access.token_file, "--token-file")
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        token = content.decode("utf-16" if is_wide else "utf-8", errors="replace")
    token = token.removeprefix("\ufeff").strip()
    require(token, f"{source} is empty")
    require(
        len(token) <= _MAX_TOKEN_LENGTH and re.fullmatch("[ -~]+", token),
        f"{source} must hold one line of at most {_MAX_TOKEN_LENGTH} printable ASCII characters",
    )
    return token
