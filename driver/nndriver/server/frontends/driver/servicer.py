"""Brings the calls of `driver.proto` from gRPC to the `DriverService`."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

import grpc

from nndriver import limits
from nndriver.budget import Account, Charge
from nndriver.errors import DriverError, ErrorStatus, invalid, require
from nndriver.model.content import ContentWriter
from nndriver.server.calls.awaiting import free_in_background
from nndriver.server.calls.execution import timeout_of
from nndriver.server.calls.hal_execution import HalExecution
from nndriver.server.calls.preparation import Caller
from nndriver.server.calls.service import UNARY_METHODS, DriverService
from nndriver.server.frontends.failures import Context, abort, failure_of
from nndriver.server.frontends.grpc_calls import OpenStreams, client_of, read_message, stated_client
from nndriver.v1 import driver_pb2 as pb

_Handler = Callable[[Any, Any, Context], Awaitable[Any]]


def _reporting(handler: _Handler) -> _Handler:
    """Turns whatever it raises into the call's status."""

    @wraps(handler)
    async def reporting(self: Any, request: Any, context: Context) -> Any:
        try:
            return await handler(self, request, context)
        except grpc.aio.BaseError:  # The client has gone.
            raise
        except Exception as cause:
            await abort(context, cause)

    return reporting


class DriverServicer:
    def __init__(self, service: DriverService, streams: OpenStreams) -> None:
        self._service, self._streams = service, streams
        for name in UNARY_METHODS:
            setattr(self, name, partial(_unary, getattr(service, name)))

    @_reporting
    async def OpenSession(self, request: pb.OpenSessionRequest, context: Context) -> None:
        service = self._service
        session = service.sessions.open(stated_client(context))
        try:
            opened = pb.OpenSessionResponse(session=session.name, local_socket=service.local_socket)
            await context.write(opened)
            await self._streams.wait(asyncio.Event().wait)
        finally:
            if not self._streams.is_stopping:  # Calls that are draining still need their models.
                free_in_background(service.sessions.close(session))

    @_reporting
    async def PrepareInBackground(self, request: pb.PrepareRequest, context: Context) -> None:
        preparation = self._service.preparation(request, Caller(client_of(context)))
        await preparation.validate()
        await context.write(pb.PrepareProgress())
        await context.write(pb.PrepareProgress(prepared=await preparation.compile()))

    @_reporting
    async def CallInChunks(self, chunks: object, context: Context) -> pb.Reply:
        chunk, client = await self._streams.next(context) or pb.Chunk(), client_of(context)
        call, size = chunk.call, chunk.call.attachment_size
        require(call.HasField("attachment_size"), "the first chunk needs a call and its size")
        limits.check("model_bytes", size, "the model")
        with Charge(size, "the model, while it arrives", Account(client=client)):
            writer = ContentWriter(size)
            while chunk is not grpc.aio.EOF:
                writer.write(chunk.data)
                chunk = await read_message(context)
        return await self._service.call(call, Caller(client, writer.finish()))

    @_reporting
    async def ExecuteBurst(self, requests: object, context: Context) -> None:
        caller = Caller(client_of(context))
        while (request := await self._streams.next(context)) is not None:
            try:
                response = await self._service.Execute(request, caller)
            except Exception as cause:
                response = pb.ExecuteResponse(failure=failure_of(cause))
            await context.write(response)

    @_reporting
    async def ExecuteFenced(self, steps: object, context: Context) -> None:
        step = await self._streams.next(context) or pb.FencedStep()
        require(step.HasField("launch"), "a fenced run must begin with launch")
        execution = await self._service.load_and_bind(step.launch, Caller(client_of(context)))
        if not isinstance(execution, HalExecution):
            raise invalid("a fenced run needs a request in the HAL's form")
        execution.check_fenced()
        timeout, launch_ns = timeout_of(step.launch), time.perf_counter_ns()
        try:
            await context.write(pb.ExecuteResponse())
            step = await self._streams.next(context) or pb.FencedStep()
            if not step.HasField("start"):
                raise DriverError(ErrorStatus.GENERAL_FAILURE, "the run was never started")
        except BaseException:
            execution.clear_outputs()
            raise
        waited_ns = time.perf_counter_ns() - launch_ns
        left = math.inf if timeout is None else max(timeout - waited_ns / 1e9, 0)
        if step.start.HasField("duration_ns"):
            left = min(left, step.start.duration_ns / 1e9)
        response = await self._service.run(execution, left, step.start.contents)
        if response.HasField("timing"):
            response.fenced_timing.CopyFrom(response.timing)
            response.timing.driver_ns += waited_ns
        await context.write(response)


@_reporting
async def _unary(
    method: Callable[[Any, Caller], Awaitable[Any]], request: Any, context: Context
) -> Any:
    return await method(request, Caller(client_of(context)))
