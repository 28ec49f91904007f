"""Puts a worker's front ends on its device, and starts and stops them."""

import asyncio
import ctypes
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import nullcontext, suppress
from typing import Any, Self, TypeVar

import uvloop

from nndriver import budget
from nndriver.engine.device import LocalDevice
from nndriver.server.access.binding import bind_privately, bind_server
from nndriver.server.access.inherited import InheritedListeners
from nndriver.server.access.local_socket import listening_locally
from nndriver.server.access.tokens import FrontCheck, TokenCheck
from nndriver.server.calls.awaiting import free_in_background
from nndriver.server.calls.delegate.service import DelegateService
from nndriver.server.calls.inference.service import InferenceService
from nndriver.server.calls.ndk.service import NdkService
from nndriver.server.calls.service import DriverService
from nndriver.server.frontends.driver.servicer import DriverServicer
from nndriver.server.frontends.grpc_calls import OpenStreams
from nndriver.server.frontends.grpc_server import new_server
from nndriver.server.frontends.health import Health
from nndriver.server.frontends.inference.servicer import InferenceServicer
from nndriver.server.frontends.registration import DRIVER, HEALTH, INFERENCE, add_services
from nndriver.server.frontends.shared_memory.listener import Fronts, Listener
from nndriver.server.models.cache import ModelCache
from nndriver.server.models.named import NamedModels
from nndriver.server.monitoring import metrics
from nndriver.server.monitoring.watch import Watch
from nndriver.server.settings import DRAIN_SECONDS, Settings
from nndriver.transport.address import Address
from nndriver.transport.event_loop import background_loop
from nndriver.v1.ndk_pb2 import NdkRequest

_HOUSEKEEPING_SECONDS = 1

_Result = TypeVar("_Result")

# glibc keeps freed memory until it is asked. Other C libraries give it back by themselves.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", int)


class Server:
    """Serves from construction until `stop`. One event loop waits on all its sockets."""

    def __init__(
        self,
        device: LocalDevice,
        address: Address,
        settings: Settings | None = None,
        watch: Watch | None = None,
        *,
        is_later_worker: bool = False,
        inherited: InheritedListeners | None = None,
        front_secret: str = "",
    ) -> None:
        """With a `front_secret`, front processes take the network's calls and pass them on."""
        settings, self._front_secret = settings or Settings(), front_secret
        self._loop = background_loop("nndriver-server", uvloop.new_event_loop)
        device.get_capabilities()  # The first time, it reads the driver's source.
        self.models = ModelCache(device, watch or Watch(), settings)
        self.named_models = NamedModels(
            lambda upload: self.on_loop(self.models.open(upload)),
            device.scheduler,
            settings.model_files,
            settings.model_folder,
        )
        self._health, self._streams = Health((DRIVER, INFERENCE)), OpenStreams()
        self.inference = InferenceService(
            self.named_models,
            device.scheduler,
            lambda: self._health.is_serving,
            settings.allow_shared_memory,
        )
        self.service = DriverService(
            device, self.models, self.inference.find, settings.unsupported_operations
        )
        delegate = DelegateService(self.service, settings.unsupported_operations)
        self.service.other_methods |= delegate.methods()
        self.service.other_methods["Ndk"] = NdkRequest, NdkService(self.service).call
        self._stops: list[Callable[[float], Awaitable[None]]] = []
        """Of the optional front ends. Each takes the seconds that calls have to finish."""
        self.address = self.on_loop(self._start(address, settings, is_later_worker, inherited))
        """With the real port, where 0 asked for any."""
        if metrics.is_on:
            device.scheduler.observer = metrics.count_request
            metrics.QUEUE.set_function(lambda: device.scheduler.waiting)
            metrics.MEMORY.set_function(budget.bytes_in_use)
            metrics.MODELS.set_function(self.models.__len__)
            metrics.SESSIONS.set_function(self.service.sessions.__len__)

    def load_models(self, strict: bool) -> None:
        """Warms the named models, and then reports ready. See `NamedModels.load`."""
        self.named_models.load(strict)
        self.on_loop(self._health.begin_serving())

    async def serve_frigate(self, listeners: Sequence[socket.socket], settings: Settings) -> None:
        """It takes over the sockets, until `stop`."""
        # Imported only now, since ZeroMQ would slow the start of every other service.
        from nndriver.server.frontends.frigate.front import FrigateFront

        front = FrigateFront(self.models, self.inference, settings)
        await front.start(listeners)
        self._stops.append(front.stop)

    def end_streams(self) -> None:
        """Lets fronts drain, whose relayed streams would never end. Other calls are answered."""
        self._loop.call_soon_threadsafe(self._health.drain)
        self._loop.call_soon_threadsafe(self._streams.stop)

    def stop(self) -> None:
        """Takes no new calls, and lets those in flight finish."""
        end = time.monotonic() + DRAIN_SECONDS
        self.named_models.stop()
        self.on_loop(self._stop(DRAIN_SECONDS))
        self.named_models.join(end - time.monotonic())

    def on_loop(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """For other threads."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    async def _start(
        self,
        address: Address,
        settings: Settings,
        is_later_worker: bool,
        inherited: InheritedListeners | None,
    ) -> Address:
        access, service = settings.access, self.service
        tokens = [TokenCheck(access)] if access.has_token else []
        secret, fronts = self._front_secret, None
        self._grpc = new_server([FrontCheck(secret)] if secret else tokens, is_private=bool(secret))
        inference = InferenceServicer(self.inference, self._streams)
        driver = DriverServicer(service, self._streams)
        add_services(
            self._grpc, {DRIVER: driver, INFERENCE: inference, HEALTH: self._health}, self._streams
        )
        if secret:
            fronts = Fronts(secret, bind_privately(self._grpc), self.inference)
        else:
            address = bind_server(self._grpc, address, access, inherited)
        self.listener = Listener(
            service,
            lambda token: not access.tls_client_ca and all(x.accepts(token) for x in tokens),
            fronts,
        )
        if inherited and inherited.local:
            self.listener.start(address, nullcontext(inherited.local))
        else:
            self.listener.start(address, listening_locally(address, is_later_worker, access.socket))
        if self.named_models.is_loaded:
            await self._health.begin_serving()
        await self._grpc.start()
        if inherited and inherited.http:
            # Imported only now, since aiohttp would slow the start of every other service.
            from nndriver.server.frontends.http.front import HttpFront

            await (http := HttpFront(self.inference, access)).start(inherited.http)
            self._stops.append(http.stop)
        if inherited and inherited.frigate:
            await self.serve_frigate(inherited.frigate, settings)
        self._housekeeping = asyncio.create_task(self._keep_house())
        return address

    async def _stop(self, grace: float) -> None:
        self._health.drain()
        self.listener.stop()
        stopped = asyncio.gather(self._grpc.stop(grace), *(stop(grace) for stop in self._stops))
        await asyncio.sleep(0)  # So that a client whose stream ends finds no way back in.
        self._streams.stop()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.listener.drain(), grace)
        await stopped
        self._housekeeping.cancel()
        self.inference.take_expired()
        self.service.sessions.close_all()
        self.models.close()

    async def _keep_house(self) -> None:
        """Frees the models and all else that has expired, and gives freed memory back."""
        freed = budget.bytes_freed()
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
            if expired := [*self.models.take_expired(), *self.inference.take_expired()]:
                await free_in_background(expired)
            if freed != (freed := budget.bytes_freed()):
                await asyncio.to_thread(_trim_heap, 0)
