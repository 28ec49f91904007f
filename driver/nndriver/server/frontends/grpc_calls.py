"""What the gRPC front ends share: who is calling, and streams that wait for their clients."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from functools import lru_cache
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.calls.preparation import Caller
from nndriver.server.frontends.failures import Context, abort
from nndriver.transport import wire

PEER_KEY = "nndriver-peer"
"""Under it a front states its caller's address. It counts only on a Unix socket, where the peer is
local anyway and so has nothing to gain."""
_PRIVATE_PEER = "unix"
# As gRPC writes a peer's address.
_LOCAL_PEERS = ("unix:", "unix-abstract:", "ipv4:127.", "ipv6:%5B::1%5D", "ipv6:%5B::ffff:127.")


def stated_client(context: Context) -> Hashable:
    stated = (value for key, value in context.invocation_metadata() or () if key == wire.CLIENT_KEY)
    return next(stated, None)


def client_of(context: Context) -> Hashable:
    return caller_of(context).client


def caller_of(context: Context) -> Caller:
    peer, client = context.peer(), None
    for key, value in context.invocation_metadata() or ():
        if key == wire.CLIENT_KEY:
            client = client or value
        elif key == PEER_KEY and peer.startswith(_PRIVATE_PEER):
            peer = str(value)
    return _caller(peer, client)


@lru_cache(maxsize=1024)
def _caller(peer: str, client: Hashable) -> Caller:
    return Caller(client or peer, is_local=peer.startswith(_LOCAL_PEERS))


async def refuse_undecodable(context: Context) -> NoReturn:
    await context.abort(grpc.StatusCode.INTERNAL, "Exception deserializing request!")


async def read_message(context: Context) -> Any:
    try:
        return await context.read()
    except DecodeError:
        await refuse_undecodable(context)


class OpenStreams:
    """A stream that waits for its client never ends by itself, so a stop must end it."""

    def __init__(self) -> None:
        self._waiting: set[asyncio.Task[Any]] = set()
        self.is_stopping = False

    def stop(self) -> None:
        self.is_stopping = True
        for task in self._waiting:
            task.cancel()

    async def wait(self, awaited: Callable[[], Awaitable[Any]]) -> Any:
        """Its result, or None once the service is stopping."""
        task = asyncio.current_task()
        if self.is_stopping or task is None:
            return None
        self._waiting.add(task)
        try:
            return await awaited()
        except asyncio.CancelledError:
            if not self.is_stopping or task.uncancel():
                raise
            return None
        finally:
            self._waiting.remove(task)

    async def next(self, context: Context) -> Any:
        """The client's next message. None once it has finished, or the service is stopping."""
        message = await self.wait(lambda: read_message(context))
        return None if message is grpc.aio.EOF else message

    async def each(self, context: Context) -> AsyncIterator[Any]:
        """A stop ends the call with an error, since the client may have sent more."""
        while (message := await self.next(context)) is not None:
            yield message
        if self.is_stopping:
            stopping = DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the service is stopping")
            await abort(context, stopping)
