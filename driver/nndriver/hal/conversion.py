"""Between the HAL's types and the client's. What is wrong with them is for the driver to find."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from nndriver import interface
from nndriver.client import hal_requests as requests
from nndriver.errors import invalid, require
from nndriver.formats.model import Model as DriverModel
from nndriver.hal.extension import ID_BITS, ExtensionOperandType, ExtensionOperationType, own_prefix
from nndriver.hal.types import (
    DataLocation,
    ExecutionResult,
    ExtensionNameAndPrefix,
    Memory,
    Model,
    Operand,
    OperandLifeTime,
    OperandType,
    Operation,
    OperationType,
    OutputShape,
    Request,
    RequestArgument,
    Subgraph,
    SymmPerChannelQuantParams,
    Timing,
    TokenValuePair,
)
from nndriver.v1 import model_pb2


@contextmanager
def marshalling() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid(f"an argument does not fit its type: {error}") from None


def driver_model(model: Model) -> DriverModel:
    message = model_pb2.OperationList(relaxed=model.relaxComputationFloat32toFloat16)
    with marshalling():
        prefix = own_prefix(model.extensionNameToPrefix)
        message.extended = prefix is not None
        _fill_subgraph(message.main, model.main, model, prefix)
        for subgraph in model.referenced:
            _fill_subgraph(message.referenced.add(), subgraph, model, prefix)
    return DriverModel.from_operation_list(message)


def _fill_subgraph(
    message: model_pb2.Subgraph, subgraph: Subgraph, model: Model, prefix: int | None
) -> None:
    def type_name(base: type[IntEnum], extension: type[IntEnum], code: int) -> str:
        its_prefix, identifier = divmod(code, 2**ID_BITS)
        return _name(extension, identifier) if its_prefix == prefix else _name(base, code)

    message.inputs.extend(subgraph.inputIndexes)
    message.outputs.extend(subgraph.outputIndexes)
    for operation in subgraph.operations:
        name = type_name(OperationType, ExtensionOperationType, operation.type)
        message.operations.add(type=name, inputs=operation.inputs, outputs=operation.outputs)
    for operand in subgraph.operands:
        added = message.operands.add(
            type=type_name(OperandType, ExtensionOperandType, operand.type),
            dimensions=operand.dimensions,
            scale=operand.scale,
            zero_point=operand.zeroPoint,
            lifetime=_name(OperandLifeTime, operand.lifetime),
            data=_data(operand, model),
        )
        if operand.extraParams is not None:
            added.channel_quant.scales.extend(operand.extraParams.scales)
            added.channel_quant.channel_dim = operand.extraParams.channelDim


def hal_model(message: model_pb2.OperationList) -> Model:
    """The inverse of `driver_model`, for a valid list with no pooled constants."""
    values = bytearray()

    def operand(each: model_pb2.Operand) -> Operand:
        lifetime, data, channels = OperandLifeTime[each.lifetime], each.data, None
        location = DataLocation(0, len(values), len(data))
        if lifetime is OperandLifeTime.SUBGRAPH:
            location = DataLocation(offset=int.from_bytes(data, "little"))
        else:
            values.extend(data)
        if each.HasField("channel_quant"):
            given = each.channel_quant
            channels = SymmPerChannelQuantParams([*given.scales], given.channel_dim)
        kind, dimensions = OperandType[each.type], [*each.dimensions]
        return Operand(kind, dimensions, each.scale, each.zero_point, lifetime, location, channels)

    def subgraph(each: model_pb2.Subgraph) -> Subgraph:
        operations = [
            Operation(OperationType[op.type], [*op.inputs], [*op.outputs]) for op in each.operations
        ]
        return Subgraph([*map(operand, each.operands)], operations, [*each.inputs], [*each.outputs])

    main, *referenced = map(subgraph, (message.main, *message.referenced))
    return Model(main, referenced, bytes(values), [], message.relaxed)


def _name(enum: type[IntEnum], code: int) -> str:
    try:
        return enum(code).name
    except ValueError:
        return str(code)


def _data(operand: Operand, model: Model) -> bytes:
    """A constant that is not wholly inside its pool goes without data, which no driver takes."""
    place = operand.location
    pool: bytes | memoryview = b""
    if operand.lifetime == OperandLifeTime.SUBGRAPH:
        return place.offset.to_bytes(4, "little")
    if operand.lifetime == OperandLifeTime.CONSTANT_COPY:
        pool = model.operandValues
    elif operand.lifetime == OperandLifeTime.CONSTANT_POOL and (
        0 <= place.poolIndex < len(model.pools)
    ):
        pool = model.pools[place.poolIndex].array.data
    end = place.offset + place.length
    is_inside = 0 <= place.offset <= end <= end + place.padding <= len(pool)
    return bytes(pool[place.offset : end]) if is_inside else b""


def pooled_constants(model: Model) -> list[tuple[Memory, DataLocation]]:
    """Of a valid model."""
    return [
        (model.pools[operand.location.poolIndex], operand.location)
        for subgraph in (model.main, *model.referenced)
        for operand in subgraph.operands
        if operand.lifetime == OperandLifeTime.CONSTANT_POOL
    ]


def driver_request(request: Request) -> requests.Request:
    def argument(each: RequestArgument) -> requests.Argument:
        at, dimensions = each.location, tuple(each.dimensions)
        return requests.Argument(
            at.poolIndex, at.offset, at.length, at.padding, dimensions, each.hasNoValue
        )

    inputs, outputs = [*map(argument, request.inputs)], [*map(argument, request.outputs)]
    return requests.Request(inputs, outputs, list(request.pools))


def hal_result(result: requests.Result) -> ExecutionResult:
    shapes = [OutputShape(list(each.shape), each.is_sufficient) for each in result.shapes]
    return ExecutionResult(result.sufficient, shapes, hal_timing(result.timing))


def hal_timing(timing: interface.Timing | None) -> Timing:
    return Timing() if timing is None else Timing(timing.device_ns, timing.driver_ns)


def check_hints(hints: list[TokenValuePair], extensions: list[ExtensionNameAndPrefix]) -> None:
    """The driver knows no hint, so none is sent."""
    if extensions:
        own_prefix(extensions)
    require(len({hint.token for hint in hints}) == len(hints), "two hints have the same token")
