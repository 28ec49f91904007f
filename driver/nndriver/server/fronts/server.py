"""Puts a front's gRPC and HTTP servers on its link to the worker, and starts and stops them."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import cast

from nndriver.server.access.binding import bind_server
from nndriver.server.access.inherited import InheritedListeners
from nndriver.server.access.tokens import Access, TokenCheck
from nndriver.server.calls.inference.service import InferenceService
from nndriver.server.frontends.grpc_calls import OpenStreams
from nndriver.server.frontends.grpc_server import new_server
from nndriver.server.fronts.forwarding import Forwarder
from nndriver.server.fronts.inference import RelayedInference
from nndriver.server.fronts.runs import RunHandlers
from nndriver.server.fronts.worker_link import WorkerLink
from nndriver.server.monitoring import metrics
from nndriver.transport.address import Address


class FrontServer:
    """Used on the event loop."""

    def __init__(self, local_socket: str, secret: str, access: Access) -> None:
        self.link, self._access = WorkerLink(local_socket, secret), access
        self._forwarder, self._streams = Forwarder(self.link), OpenStreams()
        self._stops: list[Callable[[float], Awaitable[None]]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, inherited: InheritedListeners, handover: socket.socket | None) -> None:
        """HTTP connections arrive on `handover`, as descriptors."""
        access = self._access
        metrics.relay_refusal = self.link.report_refusal
        self._tasks.add(asyncio.create_task(self.link.keep_connected()))
        server = new_server([TokenCheck(access)] if access.has_token else [])
        runs = RunHandlers(self.link, self._forwarder, self._streams)
        server.add_generic_rpc_handlers([*runs.handlers(), self._forwarder])
        bind_server(server, Address(), access, inherited)
        await server.start()
        self._stops.append(server.stop)
        if handover:
            await self._start_http(handover)

    async def stop(self, grace: float) -> None:
        """Takes no new calls, and lets those in flight finish."""
        self.link.stop_waiting()
        stopped = asyncio.gather(*(stop(grace) for stop in self._stops))
        await asyncio.sleep(0)  # So that a client whose stream ends finds no way back in.
        self._streams.stop()
        await stopped

    async def _start_http(self, handover: socket.socket) -> None:
        # Imported only now, since aiohttp would slow the start of every other front.
        from nndriver.server.frontends.http.front import HttpFront

        service = cast(InferenceService, RelayedInference(self.link, self._forwarder))
        await (http := HttpFront(service, self._access)).start([])
        self._stops.append(http.stop)
        loop = asyncio.get_running_loop()

        def adopt() -> None:
            data, descriptors, _, _ = socket.recv_fds(handover, 1, 1)
            if not data:
                loop.remove_reader(handover.fileno())
            for each in descriptors:
                self._tasks.add(task := loop.create_task(http.adopt(socket.socket(fileno=each))))
                task.add_done_callback(self._tasks.discard)

        loop.add_reader(handover.fileno(), adopt)
