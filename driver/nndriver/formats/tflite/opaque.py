"""Wraps what the driver does not model in a .tflite file, which LiteRT can run."""

import copy
from typing import Any

import numpy as np

from nndriver.formats.tflite.builder import SubgraphBuilder
from nndriver.formats.tflite.reader import NotModelled, integers
from nndriver.formats.tflite.scope import SourceOperator
from nndriver.formats.tflite.writer import TfliteWriter
from nndriver.model.content import Content
from nndriver.model.operation_types import OPAQUE_PREFIX
from nndriver.model.subgraph import Operand
from nndriver.model.types import Lifetime, OperandType


def emit_file(
    builder: SubgraphBuilder,
    name: str,
    reason: str,
    content: Content,
    inputs: list[int],
    outputs: list[int],
) -> None:
    """Emits an operation that runs `content`. The reason is kept as the name of its operand."""
    kind, lifetime = OperandType.TENSOR_UINT8, Lifetime.CONSTANT_COPY
    file = builder.add(Operand(kind, (len(content),), lifetime, data=content, name=reason))
    builder.emit(OPAQUE_PREFIX + name, [file, *inputs], outputs)


def emit_opaque(source: SourceOperator, reason: str) -> None:
    """Emits an operator as a file of its own. Its variable tensors become inputs and outputs."""
    scope, writer = source.scope, TfliteWriter()
    if _calls_subgraphs(source.table):
        raise NotModelled(f"its {source.name} calls subgraphs")
    given = dict.fromkeys(index for index in source.input_tensors if index != -1)
    fed = [index for index in given if not scope.is_stored(index)]
    variables = [index for index in fed if scope.tensor(index).isVariable]
    intermediates = integers(source.table.intermediates)

    constants = (scope.tensor(index) for index in set(given).difference(fed))
    size = sum(len(scope.file.stored_bytes(each)) for each in constants)
    size += len(custom := scope.file.custom_options(source.table))
    scope.file.charge.add(size, "a copy of its weights")
    copies = {-1: -1}
    for index in dict.fromkeys([*given, *source.output_tensors, *intermediates]):
        tensor = scope.tensor(index)
        if tensor.quantization is not None and tensor.quantization.details is not None:
            raise NotModelled("it has a tensor with blockwise or custom quantization")
        stored = index in given and scope.is_stored(index)
        copies[index] = writer.adopt_tensor(
            copy.copy(tensor), scope.file.stored_bytes(tensor) if stored else b""
        )

    table = copy.copy(source.table)
    table.inputs = [copies[index] for index in source.input_tensors]
    table.outputs = [copies[index] for index in source.output_tensors]
    table.intermediates = [copies[index] for index in intermediates]
    table.customOptions = np.frombuffer(custom, np.uint8) if custom else None
    table.largeCustomOptionsOffset = table.largeCustomOptionsSize = 0
    writer.adopt_operator(table, scope.file.root.operatorCodes[table.opcodeIndex])
    writer.set_boundary(
        [copies[i] for i in fed], [copies[i] for i in (*source.output_tensors, *variables)]
    )

    inputs = [scope.read(index) for index in fed]
    outputs = source.outputs() + [scope.next_value(index) for index in variables]
    emit_file(scope.builder, source.name, reason, writer.to_content(), inputs, outputs)


def _calls_subgraphs(table: Any) -> bool:
    options = (each for each in (table.builtinOptions, table.builtinOptions2) if each is not None)
    return any("subgraph" in name.lower() for each in options for name in vars(each))
