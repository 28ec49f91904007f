"""The processes of serving.py: a client that sends one request again and again, and idle servers.

Each reads pickled orders from its standard input. Only a server that does nothing gets just one.
"""

import asyncio
import pickle
import socket
import statistics
import sys
import time
from dataclasses import dataclass

import grpc
import uvloop

_RETRYABLE = (grpc.StatusCode.UNAVAILABLE,)


@dataclass
class Call:
    """One encoded request, and the bytes that every answer must contain."""

    address: str
    path: str
    request: bytes
    expected: list
    headers: dict | None = None
    """Set for HTTP."""


class Unavailable(Exception):
    """The protocol's retryable error."""


class GrpcConnection:
    def __init__(self, call):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.aio.insecure_channel(call.address, options)
        self._method, self._request = self._channel.unary_unary(call.path), call.request

    async def ask(self):
        try:
            return await self._method(self._request)
        except grpc.aio.AioRpcError as error:
            if error.code() in _RETRYABLE:
                raise Unavailable from error
            raise

    async def close(self):
        await self._channel.close()


class HttpConnections:
    def __init__(self, call):
        import aiohttp

        self._session, self._cut = aiohttp.ClientSession(), aiohttp.ClientError
        self._call, self._url = call, f"http://{call.address}{call.path}"
        self._headers = call.headers | {"Accept-Encoding": "identity"}

    async def ask(self):
        try:
            post = self._session.post(self._url, data=self._call.request, headers=self._headers)
            async with post as response:
                if response.status == 503:
                    raise Unavailable
                return await response.read()
        except self._cut as error:
            raise Unavailable from error

    async def close(self):
        await self._session.close()


async def send(call, in_flight, warm_seconds, seconds, most):
    """Until the seconds have passed, or `most` have been answered."""
    connection = (GrpcConnection if call.headers is None else HttpConnections)(call)
    clock, times, errors, wrong = time.perf_counter, [], [], 0
    begin = clock() + warm_seconds
    end = begin + seconds

    async def repeat():
        nonlocal wrong
        while (start := clock()) < end and len(times) < most:
            try:
                answer = await connection.ask()
            except Unavailable:
                errors.append(clock() - start)
                await asyncio.sleep(0.01)
                continue
            if begin <= (now := clock()) < end:
                times.append(now - start)
            wrong += not all(each in answer for each in call.expected)

    await asyncio.gather(*(repeat() for _ in range(in_flight)))
    elapsed = min(clock(), end) - begin
    await connection.close()
    return {
        "rate": len(times) / elapsed,
        "answered": len(times),
        "median": statistics.median(times or [0]),
        "wrong": wrong,
        "errors": errors,
    }


async def serve_nothing(protocol, port, answer):
    """It reads each request whole, and gives the same answer."""
    if protocol == "http":
        from aiohttp import web

        async def respond(request):
            await request.read()
            return web.Response(body=answer)

        listener = socket.create_server(("127.0.0.1", port), reuse_port=True)
        server = web.Server(respond, access_log=None)
        await asyncio.get_running_loop().create_server(server, sock=listener)
    else:

        async def respond(request, context):
            return answer

        server = grpc.aio.server()
        handlers = {"Call": grpc.unary_unary_rpc_method_handler(respond)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Idle", handlers)])
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
    _report(None)
    await asyncio.Event().wait()


def _report(result):
    pickle.dump(result, sys.stdout.buffer)
    sys.stdout.flush()


async def _obey():
    import aiohttp  # noqa: F401  # Now, so that no measurement pays for it.

    _report(None)
    while sys.stdin.buffer.peek(1):
        name, *arguments = pickle.load(sys.stdin.buffer)
        _report(await {"send": send, "serve": serve_nothing}[name](*arguments))


if __name__ == "__main__":
    uvloop.run(_obey())
