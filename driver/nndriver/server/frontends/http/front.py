"""The HTTP server: connections, who is calling, and the drain."""

import asyncio
import logging
import socket
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus

from aiohttp import hdrs, web

from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.access import tls
from nndriver.server.access.binding import BACKLOG
from nndriver.server.access.tokens import Access, TokenCheck
from nndriver.server.calls.inference.service import InferenceService
from nndriver.server.calls.preparation import Caller
from nndriver.server.frontends.http import calls
from nndriver.server.frontends.http.bodies import SMALL_BYTES
from nndriver.server.frontends.http.errors import HttpError, error_response
from nndriver.server.frontends.http.routes import find_route
from nndriver.server.monitoring import metrics
from nndriver.transport import wire

_HEALTH_PATHS = ("/v2/health/live", "/v2/health/ready")
_LOOPBACK = ("127.", "::ffff:127.")
_LAST_WRITE_SECONDS = 0.1

# aiohttp logs a traceback for each malformed request, with which anyone could fill the log.
_protocol_log = logging.getLogger(f"{__name__}.protocol")
_protocol_log.setLevel(logging.CRITICAL)


class HttpFront:
    """Serves `service` on the event loop that starts it."""

    def __init__(self, service: InferenceService, access: Access) -> None:
        self._service = service
        self._token = TokenCheck(access) if access.has_token else None
        self._tls = tls.server_context(access)
        self._accepting: list[asyncio.Server] = []
        self._in_flight = 0
        self._is_draining = False
        self._drained = asyncio.Event()

    async def start(self, listeners: Sequence[socket.socket]) -> None:
        """It takes over the sockets. Other processes may accept from copies of them."""
        self._server = web.Server(
            self._handle,
            handler_cancellation=True,  # A client that leaves gives up its place in the queue.
            auto_decompress=False,
            read_bufsize=SMALL_BYTES,
            access_log=None,
            logger=_protocol_log,
        )
        loop = asyncio.get_running_loop()
        self._accepting = [
            await loop.create_server(self._server, sock=each, ssl=self._tls, backlog=BACKLOG)
            for each in listeners
        ]

    async def adopt(self, connection: socket.socket) -> None:
        """Serves a connection that another process has accepted."""
        loop = asyncio.get_running_loop()
        with suppress(OSError):  # The client has gone, or failed the handshake.
            await loop.connect_accepted_socket(self._server, connection, ssl=self._tls)

    async def stop(self, grace: float) -> None:
        """Takes no new calls, and gives those in flight `grace` seconds to finish."""
        loop = asyncio.get_running_loop()
        self._is_draining, end = True, loop.time() + grace
        for each in self._accepting:
            each.close()
        # First, since aiohttp's own shutdown stops reading the bodies that are still arriving.
        if self._in_flight:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), grace)
        self._server.pre_shutdown()
        await self._server.shutdown(max(end - loop.time(), _LAST_WRITE_SECONDS))

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        self._in_flight += 1
        try:
            if self._token and request.rel_url.raw_path not in _HEALTH_PATHS:
                _authenticate(self._token, request)
            route = find_route(request.method, request.rel_url.raw_path)
            if self._is_draining and route.call not in ("ServerLive", "ServerReady"):
                raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the service is stopping")
            answer = calls.infer if route.call == "ModelInfer" else calls.call
            response = await answer(self._service, route, request, _caller_of(request))
        except Exception as cause:
            response = error_response(cause)
            traceback.clear_frames(cause.__traceback__)  # Or a cycle could keep a large body.
            if not request.content.is_eof():  # The rest of the body may never be sent.
                response.force_close()
        finally:
            self._in_flight -= 1
            if self._is_draining and not self._in_flight:
                self._drained.set()
        if self._is_draining:
            response.force_close()
        return response


def _authenticate(token: TokenCheck, request: web.BaseRequest) -> None:
    scheme, _, given = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    if scheme.lower() != "bearer":
        message = "the service needs a token, as the header Authorization: Bearer TOKEN"
    elif not token.accepts(given):
        message = "the token is wrong"
    else:
        return
    metrics.count_refusal("access")
    raise HttpError(HTTPStatus.UNAUTHORIZED, message, {hdrs.WWW_AUTHENTICATE: "Bearer"})


def _caller_of(request: web.BaseRequest) -> Caller:
    headers = request.headers
    # A proxy or a browser on this host calls for somebody who may be anywhere.
    is_relayed = "Forwarded" in headers or "X-Forwarded-For" in headers or "Origin" in headers
    return _caller(request.protocol.peername, headers.get(wire.CLIENT_KEY, ""), is_relayed)


@lru_cache(maxsize=1024)
def _caller(peer: tuple[str, int] | None, stated: str, is_relayed: bool) -> Caller:
    """As with gRPC, each connection is a client, unless it states a name."""
    host, port = peer[:2] if peer else ("", 0)
    client = stated if stated and stated.isascii() else f"http:{host}:{port}"
    return Caller(client, is_local=(host == "::1" or host.startswith(_LOOPBACK)) and not is_relayed)
