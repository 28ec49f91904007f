"""Brings the calls of `inference.proto` from gRPC to the `InferenceService`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from nndriver.server.calls.inference.refusals import (
    AlreadyExists,
    Forbidden,
    NotFound,
    Unimplemented,
)
from nndriver.server.calls.inference.service import UNARY_METHODS, InferenceService
from nndriver.server.calls.preparation import Caller
from nndriver.server.frontends import failures
from nndriver.server.frontends.failures import Context, failure_of
from nndriver.server.frontends.fields import NotSplit, infer_response, split_infer
from nndriver.server.frontends.grpc_calls import OpenStreams, caller_of, refuse_undecodable
from nndriver.v1 import inference_pb2 as pb

REFUSAL_CODES: dict[type[Exception], grpc.StatusCode] = {
    AlreadyExists: grpc.StatusCode.ALREADY_EXISTS,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    NotFound: grpc.StatusCode.NOT_FOUND,
    Unimplemented: grpc.StatusCode.UNIMPLEMENTED,
}


class InferenceServicer:
    def __init__(self, service: InferenceService, streams: OpenStreams) -> None:
        self._service, self._streams = service, streams
        for name in UNARY_METHODS.keys() - {"ModelInfer"}:
            setattr(self, name, partial(_unary, getattr(service, name)))

    async def serialized_ModelInfer(self, message: bytes, context: Context) -> bytes:
        """No tensor is copied to be parsed, unless the message is unusual."""
        service, caller = self._service, caller_of(context)
        try:
            try:
                rest, tensors, request_id = split_infer(message)
            except NotSplit:
                request = pb.ModelInferRequest.FromString(message)
                return (await service.ModelInfer(request, caller)).SerializeToString()
            return b"".join(infer_response(*await service.infer(rest, tensors, caller), request_id))
        except DecodeError:
            await refuse_undecodable(context)
        except Exception as cause:
            await abort(context, cause)

    async def ModelStreamInfer(
        self, requests: AsyncIterator[pb.ModelInferRequest], context: Context
    ) -> AsyncIterator[pb.ModelStreamInferResponse]:
        caller = caller_of(context)
        async for request in self._streams.each(context):
            try:
                answer = await self._service.ModelInfer(request, caller)
                response = pb.ModelStreamInferResponse(infer_response=answer)
            except Exception as cause:
                response = pb.ModelStreamInferResponse(error_message=failure_of(cause).message)
            response.infer_response.id = request.id
            response.infer_response.parameters["triton_final_response"].bool_param = True
            yield response


async def abort(context: Context, cause: Exception) -> NoReturn:
    await failures.abort(context, cause, REFUSAL_CODES.get(type(cause)))


async def _unary(
    method: Callable[[Any, Caller], Awaitable[Any]], request: Any, context: Context
) -> Any:
    try:
        return await method(request, caller_of(context))
    except Exception as cause:
        await abort(context, cause)
