"""gRPC's standard health checks.

The stock servicer sends to watchers under a lock that gRPC's own thread also takes, so a watcher
that leaves during a change can hang the server. Nor can its watches be ended.
"""

import threading
from collections.abc import Collection, Iterator
from queue import SimpleQueue

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

MAX_WATCHES = 1024  # Each holds a thread, and needs no token.


class Health:
    def __init__(self, services: Collection[str]) -> None:
        self._services = {"", *services}
        self.is_serving = self._is_draining = False
        self._lock = threading.Lock()
        self._watches: set[SimpleQueue[bool]] = set()
        """Each is told of every change, and with False that it is over."""

    def begin_serving(self) -> None:
        with self._lock:
            self.is_serving = not self._is_draining
            for changes in self._watches:
                changes.put(True)

    def drain(self) -> None:
        """For good."""
        with self._lock:
            self.is_serving, self._is_draining = False, True
            for changes in self._watches:
                changes.put(False)

    def Check(
        self, request: HealthCheckRequest, context: grpc.ServicerContext
    ) -> HealthCheckResponse:
        if request.service not in self._services:
            context.abort(grpc.StatusCode.NOT_FOUND, f"unknown service {request.service[:200]!r}")
        return self._status(request.service)

    def Watch(
        self, request: HealthCheckRequest, context: grpc.ServicerContext
    ) -> Iterator[HealthCheckResponse]:
        changes = SimpleQueue[bool]()
        with self._lock:
            if len(self._watches) >= MAX_WATCHES:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many watches are open")
            self._watches.add(changes)
        try:
            goes_on = context.add_callback(lambda: changes.put(False)) and not self._is_draining
            yield (sent := self._status(request.service))
            while goes_on:
                goes_on = changes.get()
                if (status := self._status(request.service)) != sent:
                    yield (sent := status)
        finally:
            with self._lock:
                self._watches.remove(changes)

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self.is_serving else "NOT_SERVING")
