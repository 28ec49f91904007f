"""Turns the subgraphs of a .tflite file into the HAL's."""

import struct
from dataclasses import replace
from typing import Any

from nndriver.errors import invalid, located, require
from nndriver.model.operation_types import FOREIGN_PREFIX
from nndriver.model.subgraph import Subgraph
from nndriver.model.tflite.builder import SubgraphBuilder
from nndriver.model.tflite.builtins import CONVERTERS, NotModelled, SourceOperator
from nndriver.model.tflite.reader import TfliteFile, integers, text
from nndriver.model.types import Lifetime, OperandType

# The flatbuffers library has no verifier: a bad offset surfaces as one of these.
_DAMAGE = (struct.error, IndexError, TypeError, ValueError, AttributeError, OverflowError)


def import_subgraphs(content: bytes) -> list[Subgraph]:
    """The main subgraph, then the referenced ones."""
    try:
        file = TfliteFile(content)
        return [_import_subgraph(file, file.root.subgraphs[0])]
    except _DAMAGE as error:
        raise invalid(f"the .tflite file is truncated or damaged ({error})") from error


def _import_subgraph(file: TfliteFile, source: Any) -> Subgraph:
    builder = SubgraphBuilder()
    operators = source.operators or ()
    inputs = integers(source.inputs)
    written = {index for operator in operators for index in integers(operator.outputs)}
    for index, tensor in enumerate(source.tensors or ()):
        with located(f"tensor {index} ({text(tensor.name)!r})"):
            if index in inputs:
                lifetime = Lifetime.SUBGRAPH_INPUT
            elif index in written:
                lifetime = Lifetime.TEMPORARY_VARIABLE
            else:
                lifetime = Lifetime.CONSTANT_COPY if file.has_value(tensor) else Lifetime.NO_VALUE
            builder.add(file.operand(tensor, lifetime))
    tensor_count = len(builder.operands)

    for position, operator in enumerate(operators):
        name = file.operator_name(operator)
        with located(f"operator {position} ({name!r})"):
            _convert(name, operator, builder, tensor_count)

    _check_indexes(inputs + integers(source.outputs), tensor_count)
    outputs = [_make_output(builder, index) for index in integers(source.outputs)]
    return Subgraph(tuple(builder.operands), tuple(builder.operations), inputs, tuple(outputs))


def _check_indexes(indexes: tuple[int, ...], tensor_count: int) -> None:
    for index in indexes:
        require(0 <= index < tensor_count, f"tensor {index} does not exist")


def _convert(name: str, operator: Any, builder: SubgraphBuilder, tensor_count: int) -> None:
    given, outputs = integers(operator.inputs), integers(operator.outputs)
    _check_indexes(tuple(index for index in given if index != -1) + outputs, tensor_count)
    inputs = tuple(
        builder.omitted(OperandType.TENSOR_FLOAT32) if index == -1 else index for index in given
    )
    try:
        if name not in CONVERTERS:
            raise NotModelled
        CONVERTERS[name](SourceOperator(name, inputs, outputs, operator.builtinOptions), builder)
    except NotModelled as variant:
        builder.emit(f"{FOREIGN_PREFIX}{name} {variant}".rstrip(), inputs, outputs)


def _make_output(builder: SubgraphBuilder, index: int) -> int:
    if builder.operands[index].lifetime is not Lifetime.TEMPORARY_VARIABLE:
        # In the HAL an output cannot also be an input, a constant or another output.
        source, index = index, builder.temporary_like(index)
        builder.emit("IDENTITY", [source], [index])
    builder.operands[index] = replace(builder.operands[index], lifetime=Lifetime.SUBGRAPH_OUTPUT)
    return index
