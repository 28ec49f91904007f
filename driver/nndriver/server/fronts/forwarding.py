"""Passes a gRPC call to the worker as bytes, with its metadata, deadline, status and trailers."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NoReturn, cast

import grpc

from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.access.tokens import FRONT_KEY
from nndriver.server.calls.preparation import Caller
from nndriver.server.frontends.failures import Context
from nndriver.server.frontends.grpc_calls import PEER_KEY
from nndriver.server.frontends.inference.servicer import REFUSAL_CODES
from nndriver.server.frontends.registration import methods
from nndriver.server.fronts.slot import WorkerGone
from nndriver.server.fronts.worker_link import WorkerLink
from nndriver.transport import wire

_NOT_PASSED = (FRONT_KEY, PEER_KEY, "authorization", "user-agent")
_PEERS = {True: "unix:", False: "remote"}
"""What stands for a caller that is on this host, and for one that is not."""
# With no status of the worker's own, these say that the connection to it broke.
_CUT_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


class Forwarder(grpc.GenericRpcHandler):
    """Handles every method that the front does not handle itself."""

    def __init__(self, link: WorkerLink) -> None:
        self._link, self._methods = link, methods()

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        path = details.method
        if (method := self._methods.get(path)) is None:
            return grpc.stream_stream_rpc_method_handler(partial(self._unknown, path))
        if method.client_streaming and not method.server_streaming:
            return grpc.stream_unary_rpc_method_handler(partial(self._upload, path))
        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(partial(self._both_ways, path))
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(partial(self.relay_responses, path))
        return grpc.unary_unary_rpc_method_handler(partial(self.unary, path))

    async def unary(self, path: str, request: bytes, context: Context) -> bytes:
        async with self._call(path, "unary_unary", request, context) as call:
            response: bytes = await call
            return response

    async def relay_responses(self, path: str, request: bytes, context: Context) -> None:
        """Also for one message of a client's stream, which then gets a call of its own."""
        async with self._call(path, "unary_stream", request, context) as call:
            await _write_responses(call, context)

    async def call_for(self, caller: Caller, path: str, request: bytes) -> bytes:
        """A unary call for a client of another protocol. It raises what the worker raised."""
        session, peer = await self._link.session(), _PEERS[caller.is_local]
        metadata = (FRONT_KEY, self._link.secret), (PEER_KEY, peer)
        method: Any = session.channel.unary_unary(path)
        try:
            response: bytes = await method(request, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            if isinstance(failure := _error_of(error), WorkerGone):
                await self._link.await_end(session)
            raise failure from None
        return response

    async def _unknown(self, path: str, requests: object, context: Context) -> None:
        """The worker's refusal says what it does offer."""
        await self.relay_responses(path, b"", context)

    async def _both_ways(self, path: str, requests: object, context: Context) -> None:
        async with self._call(path, "stream_stream", None, context) as call:
            sending = asyncio.create_task(_write_requests(context, call))
            try:
                await _write_responses(call, context)
            finally:
                sending.cancel()

    async def _upload(self, path: str, requests: object, context: Context) -> bytes:
        """On a thread of gRPC's. The asyncio API loses a refusal that comes during a write."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def chunks() -> Iterator[bytes]:
            with suppress(Exception):  # The client has gone, which cancels the call.
                while True:
                    chunk = asyncio.run_coroutine_threadsafe(context.read(), loop).result()
                    if chunk is grpc.aio.EOF:
                        return
                    yield chunk

        async with self._call(path, "stream_unary", chunks(), context) as call:
            call.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
            await ended.wait()
            response: bytes = call.result()
            return response

    @asynccontextmanager
    async def _call(
        self, path: str, kind: str, request: object, context: Context
    ) -> AsyncIterator[Any]:
        try:
            session = await self._link.session()
        except WorkerGone:
            await abort_as_cut_off(context)
        metadata = [x for x in context.invocation_metadata() or () if x[0] not in _NOT_PASSED]
        metadata += (FRONT_KEY, self._link.secret), (PEER_KEY, context.peer())
        start: Any
        if kind == "stream_unary":
            start = session.blocking_channel.stream_unary(path).future
        else:
            start = getattr(session.channel, kind)(path)
        call = start(request, timeout=context.time_remaining(), metadata=metadata)
        try:
            yield call
        except grpc.RpcError as raised:
            error = cast(Any, raised)
            code, trailers = error.code(), tuple(map(tuple, error.trailing_metadata() or ()))
            if code in _CUT_CODES and all(each[0] != wire.STATUS_KEY for each in trailers):
                await self._link.await_end(session)
                await abort_as_cut_off(context)
            await context.abort(code, error.details() or "", trailers)
        finally:
            call.cancel()


def _error_of(error: grpc.aio.AioRpcError) -> DriverError:
    code, message = error.code(), error.details() or ""
    if status := dict(tuple(error.trailing_metadata() or ())).get(wire.STATUS_KEY):
        for kind, its_code in REFUSAL_CODES.items():
            if code is its_code:
                return cast(DriverError, kind(message))
        return DriverError(ErrorStatus[str(status)], message)
    return WorkerGone() if code in _CUT_CODES else DriverError(ErrorStatus.GENERAL_FAILURE, message)


async def abort_as_cut_off(context: Context) -> NoReturn:
    """With no status in the trailers, as if the connection had broken. Our client then retries."""
    await context.abort(grpc.StatusCode.UNAVAILABLE, WorkerGone().message)


async def _write_responses(call: Any, context: Context) -> None:
    async for response in call:
        await context.write(response)


async def _write_requests(context: Context, call: Any) -> None:
    try:
        while (request := await context.read()) is not grpc.aio.EOF:
            await call.write(request)
        if not context.cancelled():
            await call.done_writing()
    except (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError):
        pass  # One side has ended the call, which the reader of responses reports.
