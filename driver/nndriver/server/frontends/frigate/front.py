"""The ZeroMQ socket on which detectors' messages arrive."""

import asyncio
import socket
from collections.abc import Sequence

import zmq
import zmq.asyncio

from nndriver.server.calls.inference.service import InferenceService
from nndriver.server.frontends.frigate.calls import DetectorCalls
from nndriver.server.frontends.frigate.history import History
from nndriver.server.frontends.frigate.models import DetectorModels
from nndriver.server.models.cache import ModelCache
from nndriver.server.settings import Settings, largest_message

_BUFFERED_MESSAGES = 8  # Of each connection. Frigate sends one at a time.
_LINGER_MILLISECONDS = 1000


class FrigateFront:
    """A ROUTER socket, so that it serves any number of detectors at once."""

    def __init__(self, cache: ModelCache, service: InferenceService, settings: Settings) -> None:
        history = History(settings.store_folder, str(settings.frigate))
        models = DetectorModels(
            cache, service.find, service.scheduler, history, settings.frigate_model
        )
        self._calls = DetectorCalls(models, service.scheduler)
        self._answering: set[asyncio.Task[None]] = set()

    async def start(self, listeners: Sequence[socket.socket]) -> None:
        """It takes over the sockets."""
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.maxmsgsize = largest_message()
        self._socket.rcvhwm = _BUFFERED_MESSAGES
        self._socket.tcp_keepalive = 1
        self._socket.ipv6 = True
        for listener in listeners:
            endpoint = _endpoint_of(listener)
            self._socket.use_fd = listener.detach()
            self._socket.bind(endpoint)
        self._receiving = asyncio.create_task(self._receive())

    async def stop(self, grace: float) -> None:
        """Takes no new messages, and gives those in flight `grace` seconds to be answered."""
        self._receiving.cancel()
        if self._answering:
            await asyncio.wait(self._answering, timeout=grace)
        for task in self._answering:
            task.cancel()
        self._socket.close(_LINGER_MILLISECONDS)
        await asyncio.to_thread(self._context.term)

    async def _receive(self) -> None:
        while True:
            task = asyncio.create_task(self._answer(await self._socket.recv_multipart(copy=False)))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
            await asyncio.sleep(0)  # While messages wait, receiving does not yield.

    async def _answer(self, parts: list[zmq.Frame]) -> None:
        # A REQ socket puts an empty part between the return address and the message.
        start = next((at + 1 for at, part in enumerate(parts) if not len(part)), 1)
        client, message = f"frigate:{parts[0].bytes.hex()}", [x.buffer for x in parts[start:]]
        if (answer := await self._calls.answer(client, message)) is not None:
            # It never waits: a ROUTER drops what a peer is not there to take.
            await self._socket.send_multipart([*parts[:start], answer])


def _endpoint_of(listener: socket.socket) -> str:
    """As ZeroMQ writes it."""
    name = listener.getsockname()
    if listener.family == socket.AF_UNIX:
        return f"ipc://{name}"
    host = f"[{name[0]}]" if listener.family == socket.AF_INET6 else name[0]
    return f"tcp://{host}:{name[1]}"
