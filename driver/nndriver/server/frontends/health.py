"""gRPC's standard health checks. The stock servicer's watches cannot be ended, and delay a stop."""

import asyncio
from collections.abc import AsyncIterator, Collection

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from nndriver.server.frontends.failures import Context

MAX_WATCHES = 1024  # They need no token.


class Health:
    """Used on the event loop."""

    def __init__(self, services: Collection[str]) -> None:
        self._services = {"", *services}
        self.is_serving = self._is_draining = False
        self._watches: set[asyncio.Event] = set()

    async def begin_serving(self) -> None:
        self._change(is_serving=not self._is_draining)

    def drain(self) -> None:
        """For good. It ends every watch."""
        self._is_draining = True
        self._change(is_serving=False)

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in self._services:
            message = f"unknown service {request.service[:200]!r}"
            await context.abort(grpc.StatusCode.NOT_FOUND, message)
        return self._status(request.service)

    async def Watch(
        self, request: HealthCheckRequest, context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        if len(self._watches) >= MAX_WATCHES:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many watches are open")
        self._watches.add(changed := asyncio.Event())
        context.add_done_callback(lambda _: self._watches.discard(changed))  # type: ignore[arg-type]
        sent = None
        while True:
            changed.clear()
            is_last = self._is_draining
            if (status := self._status(request.service)) != sent:
                yield (sent := status)
            if is_last:
                return
            await changed.wait()

    def _change(self, is_serving: bool) -> None:
        self.is_serving = is_serving
        for changed in self._watches:
            changed.set()

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self.is_serving else "NOT_SERVING")
