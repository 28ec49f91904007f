"""The gRPC methods that run a model. A front sends these through slots."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from nndriver.errors import DriverError
from nndriver.server.calls.preparation import Caller
from nndriver.server.frontends.failures import Context, failure_of
from nndriver.server.frontends.fields import (
    NotSplit,
    Part,
    SplitRequest,
    delimited,
    split_execute,
    split_infer,
)
from nndriver.server.frontends.grpc_calls import OpenStreams, caller_of
from nndriver.server.frontends.inference.servicer import abort
from nndriver.server.frontends.registration import DRIVER, INFERENCE
from nndriver.server.fronts import results
from nndriver.server.fronts.forwarding import Forwarder, abort_as_cut_off
from nndriver.server.fronts.slot import WorkerGone
from nndriver.server.fronts.worker_link import WorkerLink
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.inference_pb2 import InferParameter, ModelInferResponse, ModelStreamInferResponse

_FINAL = ModelInferResponse(
    parameters={"triton_final_response": InferParameter(bool_param=True)}
).SerializeToString()

_Split = Callable[[bytes], SplitRequest]
_Run = Callable[[SplitRequest, Caller], Awaitable[bytes]]


class RunHandlers:
    """They take and give serialized messages, so that no tensor is copied to be parsed."""

    def __init__(self, link: WorkerLink, forwarder: Forwarder, streams: OpenStreams) -> None:
        self._link, self._forwarder, self._streams = link, forwarder, streams

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        driver = {
            "Execute": self._unary(f"/{DRIVER}/Execute", split_execute, self._execute),
            "ExecuteBurst": grpc.stream_stream_rpc_method_handler(self._execute_burst),
        }
        inference = {
            "ModelInfer": self._unary(f"/{INFERENCE}/ModelInfer", split_infer, self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream_infer),
        }
        return [
            grpc.method_handlers_generic_handler(DRIVER, driver),
            grpc.method_handlers_generic_handler(INFERENCE, inference),
        ]

    def _unary(self, path: str, split: _Split, run: _Run) -> Any:
        # Not a partial, which gRPC would unwrap at each call to see whether it is a coroutine.
        async def handle(message: bytes, context: Context) -> bytes:
            try:
                return await run(split(message), caller_of(context))
            except NotSplit:
                pass
            except WorkerGone:
                await abort_as_cut_off(context)
            except DriverError as error:
                await abort(context, error)
            return await self._forwarder.unary(path, message, context)

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _execute_burst(self, requests: object, context: Context) -> None:
        path = f"/{DRIVER}/ExecuteBurst"
        while (message := await self._streams.next(context)) is not None:
            await self._step(path, split_execute, self._burst_response, message, context)

    async def _stream_infer(self, requests: object, context: Context) -> None:
        path = f"/{INFERENCE}/ModelStreamInfer"
        async for message in self._streams.each(context):
            await self._step(path, split_infer, self._stream_response, message, context)

    async def _step(
        self, path: str, split: _Split, run: _Run, message: bytes, context: Context
    ) -> None:
        try:
            await context.write(await run(split(message), caller_of(context)))
        except NotSplit:
            await self._forwarder.relay_responses(path, message, context)
        except WorkerGone:
            await abort_as_cut_off(context)

    def _execute(self, request: SplitRequest, caller: Caller) -> Awaitable[bytes]:
        rest, tensors, _ = request
        return self._link.run("execute", rest, tensors, caller, results.execute_parts, b"".join)

    def _infer(self, request: SplitRequest, caller: Caller) -> Awaitable[bytes]:
        return self._infer_then(request, caller, b"".join)

    def _infer_then(
        self, request: SplitRequest, caller: Caller, join: Callable[[list[Part]], bytes]
    ) -> Awaitable[bytes]:
        name = delimited(ModelInferResponse.ID_FIELD_NUMBER, [request.id]) if request.id else []
        rest, tensors, decode = request.rest, request.tensors, results.infer_parts
        return self._link.run("infer", rest, tensors, caller, decode, lambda x: join(name + x))

    async def _burst_response(self, request: SplitRequest, caller: Caller) -> bytes:
        try:
            return await self._execute(request, caller)
        except WorkerGone:
            raise
        except DriverError as error:
            return pb.ExecuteResponse(failure=failure_of(error)).SerializeToString()

    async def _stream_response(self, request: SplitRequest, caller: Caller) -> bytes:
        def join(parts: list[Part]) -> bytes:
            number = ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
            return b"".join(delimited(number, [*parts, _FINAL]))

        try:
            return await self._infer_then(request, caller, join)
        except WorkerGone:
            raise
        except DriverError as error:
            response = ModelStreamInferResponse(error_message=failure_of(error).message)
            response.infer_response.MergeFromString(_FINAL)
            response.infer_response.id = request.id.decode()
            return response.SerializeToString()
