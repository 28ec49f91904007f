"""Registers each gRPC service under its standard name, and describes them all by reflection."""

import inspect
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, cast

import grpc
from google.protobuf.descriptor import FileDescriptor, MethodDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.reflection import ReflectionServicer

from nndriver.server.calls.inference.refusals import Unimplemented
from nndriver.server.frontends.failures import Context
from nndriver.server.frontends.grpc_calls import OpenStreams, refuse_undecodable
from nndriver.server.frontends.inference.servicer import abort
from nndriver.v1 import driver_pb2, inference_pb2

DRIVER = "nndriver.v1.Driver"
INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"

# Each under the name that it is served as. The two versions of reflection differ in nothing else.
_FILES: dict[str, Any] = {
    DRIVER: driver_pb2.DESCRIPTOR,
    INFERENCE: inference_pb2.DESCRIPTOR,
    HEALTH: health_pb2.DESCRIPTOR,
    "grpc.reflection.v1.ServerReflection": reflection_pb2.DESCRIPTOR,
    "grpc.reflection.v1alpha.ServerReflection": reflection_pb2.DESCRIPTOR,
}
_HANDLERS: dict[tuple[bool, bool], Any] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def add_services(
    server: grpc.aio.Server, servicers: dict[str, object], streams: OpenStreams
) -> None:
    """Those given by name, and reflection on them."""
    reflection = _Reflection(streams)
    for name in _FILES:
        _register(server, name, servicers.get(name, reflection))
    server.add_generic_rpc_handlers([_RestOfTriton()])


class _Reflection:
    def __init__(self, streams: OpenStreams) -> None:
        pool = DescriptorPool()  # In the default one, `inference` may be tritonclient's.
        for name, file in _FILES.items():
            _add(pool, file, package=name.rpartition(".")[0])
        self._servicer, self._streams = ReflectionServicer(_FILES, pool), streams

    async def ServerReflectionInfo(self, requests: object, context: Context) -> AsyncIterator[Any]:
        async for request in self._streams.each(context):
            asked = iter([_method_as_service(request)])
            for response in self._servicer.ServerReflectionInfo(asked, cast(Any, context)):
                yield response


def _method_as_service(request: Any) -> Any:
    """The protocol lets a client ask for a method's file, and a pool does not know methods."""
    service, _, method = request.file_containing_symbol.rpartition(".")
    if service in _FILES and method in _service(service).methods_by_name:
        request.file_containing_symbol = service
    return request


class _RestOfTriton(grpc.GenericRpcHandler):
    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        method = details.method.removeprefix(f"/{INFERENCE}/")
        if method == details.method:
            return None
        offered = ", ".join(_service(INFERENCE).methods_by_name)
        message = f"nndriver has no call {method[:200]}; it has {offered}"

        async def refuse(requests: object, context: Any) -> None:
            await abort(context, Unimplemented(message))

        return grpc.stream_stream_rpc_method_handler(refuse)


def methods() -> dict[str, MethodDescriptor]:
    """All that a service offers, by their paths."""
    return {f"/{name}/{each.name}": each for name in _FILES for each in _service(name).methods}


def _service(name: str) -> ServiceDescriptor:
    service: ServiceDescriptor = _FILES[name].services_by_name[name.rpartition(".")[2]]
    return service


def _register(server: grpc.aio.Server, name: str, servicer: object) -> None:
    """Generated code can register a service only under its own file's package.

    A servicer's method whose name starts with `serialized_` takes and gives bytes.
    """
    handlers = {}
    for method in _service(name).methods:
        of_kind = _HANDLERS[method.client_streaming, method.server_streaming]
        if handler := getattr(servicer, f"serialized_{method.name}", None):
            handlers[method.name] = of_kind(handler)
        elif handler := getattr(servicer, method.name, None):
            serialize = GetMessageClass(method.output_type).SerializeToString
            handlers[method.name] = of_kind(*_decoding(handler, method), serialize)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])


def _decoding(handler: Any, method: MethodDescriptor) -> tuple[Any, Any]:
    """A handler and its deserializer. grpc.aio would log a damaged message as our own fault."""
    parse = GetMessageClass(method.input_type).FromString
    if method.client_streaming:
        return handler, parse  # `read_message` refuses those.

    async def parsed(content: bytes, context: Context) -> Any:
        try:
            return parse(content)
        except DecodeError:
            await refuse_undecodable(context)

    async def unary(content: bytes, context: Context) -> Any:
        return await handler(await parsed(content, context), context)

    async def streaming(content: bytes, context: Context) -> AsyncIterator[Any]:
        async with aclosing(handler(await parsed(content, context), context)) as responses:
            async for response in responses:
                yield response

    return streaming if inspect.isasyncgenfunction(handler) else unary, None


def _add(pool: DescriptorPool, file: FileDescriptor, package: str) -> None:
    for each in file.dependencies:
        _add(pool, each, each.package)
    proto = FileDescriptorProto.FromString(file.serialized_pb)
    if package != file.package:
        _move(proto, package)
    pool.Add(proto)


def _move(file: FileDescriptorProto, package: str) -> None:
    def moved(type_name: str) -> str:
        return type_name.replace(f".{file.package}.", f".{package}.", 1)

    messages: list[DescriptorProto] = [*file.message_type]
    for message in messages:
        messages.extend(message.nested_type)
        for field in message.field:
            if field.type_name:
                field.type_name = moved(field.type_name)
    for method in file.service[0].method:
        method.input_type, method.output_type = moved(method.input_type), moved(method.output_type)
    file.name = f"{package.replace('.', '/')}/{file.name.rpartition('/')[2]}"
    file.package = package
    file.ClearField("options")
