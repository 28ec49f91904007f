"""Imports products and lookups with float results and narrow constants as weight-only operators.

The weights may be the operator's own input, or reach it through a DEQUANTIZE or a CAST.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.converters.registry import activation, check_standard_quantization
from nndriver.formats.tflite.narrow import NarrowMatrix, is_narrow, read_matrix
from nndriver.formats.tflite.reader import NotModelled, integers, text, type_name
from nndriver.formats.tflite.scope import Scope, SourceOperator
from nndriver.model.narrow import Encoding
from nndriver.model.subgraph import Operand, bytes_of
from nndriver.model.types import Array, Lifetime, OperandType

_WEIGHT_POSITIONS = {"FULLY_CONNECTED": 1, "BATCH_MATMUL": 1, "EMBEDDING_LOOKUP": 1, "GATHER": 0}
_PRODUCTS = ("FULLY_CONNECTED", "BATCH_MATMUL")
_SIGNED_INTEGERS = (Encoding.INT8, Encoding.INT4, Encoding.INT2)


def widens_constant(source: SourceOperator) -> bool:
    """Whether the operator only turns a narrow constant into float32."""
    if source.name not in ("DEQUANTIZE", "CAST") or len(source.input_tensors) != 1:
        return False
    (stored,), scope = source.input_tensors, source.scope
    return (
        is_narrow(scope, stored)
        and _has_one_float_result(source)
        and (source.name == "DEQUANTIZE" or Encoding[type_name(scope.tensor(stored))].is_float)
    )


def only_read_as_weights(scope: Scope) -> set[int]:
    """The tensors that nothing needs in float, if every reader becomes a weight-only operator."""
    weights, others = set[int](), set(integers(scope.source.outputs))
    for operator in scope.source.operators or ():
        wanted = _WEIGHT_POSITIONS.get(scope.file.operator_name(operator))
        for position, index in enumerate(integers(operator.inputs)):
            (weights if position == wanted else others).add(index)
    return weights - others


def emit_weight_only(source: SourceOperator) -> bool:
    """Emits the operator's weight-only form, if it has one."""
    position, scope = _WEIGHT_POSITIONS.get(source.name), source.scope
    if position is None or len(source.input_tensors) < 2 or not _has_one_float_result(source):
        return False
    holder, stored = scope.origin(source.input_tensors[position])
    if widening := holder.postponed.get(stored):
        stored = widening.input_tensors[0]
    # LiteRT reads an operator's own UINT8 weights as signed, as old converters wrote them.
    elif not is_narrow(holder, stored) or type_name(holder.tensor(stored)) == "UINT8":
        return False
    try:
        with source.builder.attempt():
            if source.name in _PRODUCTS:
                matrix = _emit_product(source, holder, stored, may_round_data=not widening)
            else:
                matrix = _emit_gather(source, holder, stored)
    except NotModelled:
        return False
    if not _litert_reads_alike(matrix, holder, stored, is_dequantized=bool(widening)):
        scope.file.runs_alike_in_litert = False
    return True


def widen_constant(source: SourceOperator) -> None:
    """Makes the result of an operator that `widens_constant` a constant."""
    (stored,), (target,), scope = source.input_tensors, source.outputs(), source.scope
    matrix, shape = read_matrix(scope, stored), integers(scope.tensor(stored).shape)
    scope.file.charge.add(4 * len(matrix.weights) * matrix.depth, "its weights in float32")
    data, lifetime = bytes_of(matrix.widened()), Lifetime.CONSTANT_COPY
    source.builder.operands[target] = replace(
        source.operand(target), shape=shape, lifetime=lifetime, data=data
    )
    if not _litert_reads_alike(matrix, scope, stored, is_dequantized=True):
        scope.file.runs_alike_in_litert = False


def _has_one_float_result(source: SourceOperator) -> bool:
    return [type_name(source.scope.tensor(i)) for i in source.output_tensors] == ["FLOAT32"]


def _litert_reads_alike(
    matrix: NarrowMatrix, scope: Scope, stored: int, is_dequantized: bool
) -> bool:
    """Some of LiteRT's kernels ignore zero points, or assume a type or a layout and say nothing."""
    quantization = scope.tensor(stored).quantization
    if matrix.encoding.is_float:
        return is_dequantized
    if matrix.depth * matrix.encoding.bits % 8:
        return False
    if quantization.details is not None:
        return (
            not (is_dequantized or matrix.zero_points.size)
            and matrix.encoding is Encoding.INT4
            and matrix.scales.dtype == np.float16
            and quantization.details.blockSize * matrix.scales.shape[1] == matrix.depth
            and quantization.details.blockSize % 32 == 0
        )
    if is_dequantized and matrix.encoding.bits == 8:
        return True
    return matrix.encoding in _SIGNED_INTEGERS and not matrix.zero_points.size


def _emit_product(
    source: SourceOperator, holder: Scope, stored: int, may_round_data: bool
) -> NarrowMatrix:
    scope, builder = source.scope, source.builder
    data, _, bias = (*source.input_tensors, -1)[:3]
    shape = integers(holder.tensor(stored).shape)
    if source.name == "FULLY_CONNECTED":
        options = source.options("FullyConnected")
        check_standard_quantization(options)
        is_plain = options.weightsFormat == schema.FullyConnectedOptionsWeightsFormat.DEFAULT
        fused, keeps_dimensions, transposed = activation(options), options.keepNumDims, False
        is_plain &= len(shape) == 2
    else:
        options = source.options("BatchMatMul")
        fused, keeps_dimensions, transposed = 0, True, not options.adjY
        # Leading axes of the weights must add none to the result.
        is_plain = not options.adjX and bias == -1 and set(shape[:-2]) <= {1}
        is_plain &= 2 <= len(shape) <= max(len(integers(scope.tensor(data).shape)), 2)
    if not is_plain:
        raise NotModelled("its weights are not one plain matrix")
    matrix = read_matrix(holder, stored)
    if transposed:
        scope.file.charge.add(matrix.weights.nbytes, "a transposed copy of its weights")
        matrix = matrix.transposed()
    inputs = [
        *(scope.read(data), *_operands(holder, stored, matrix), scope.read(bias)),
        *builder.ints(matrix.encoding.code, matrix.depth, fused),
        *builder.flags(keeps_dimensions, may_round_data),
    ]
    source.emit("WEIGHT_ONLY_FULLY_CONNECTED", inputs)
    return matrix


def _emit_gather(source: SourceOperator, holder: Scope, stored: int) -> NarrowMatrix:
    scope, options = source.scope, source.options("Gather")
    is_matrix = len(integers(holder.tensor(stored).shape)) == 2 == len(source.input_tensors)
    if not is_matrix or options.axis not in (0, -2) or options.batchDims:
        raise NotModelled("it does not take rows of a matrix")
    matrix = read_matrix(holder, stored)
    indexes = scope.read(source.input_tensors[1 - _WEIGHT_POSITIONS[source.name]])
    layout = source.builder.ints(matrix.encoding.code, matrix.depth)
    source.emit("WEIGHT_ONLY_GATHER", [indexes, *_operands(holder, stored, matrix), *layout])
    return matrix


@cache
def _tensor_type(dtype: np.dtype[Any]) -> OperandType:
    return OperandType[f"TENSOR_{dtype.name.upper()}"]


def _operands(scope: Scope, stored: int, matrix: NarrowMatrix) -> list[int]:
    """The weights, the scales and the zero points."""
    if matrix.scales.shape[1] == matrix.depth > 1:
        raise NotModelled("its weights are not quantized by output channel")

    def constant(array: Array, name: str = "") -> int:
        if not array.size:
            return scope.builder.omitted()
        if array is not matrix.weights:
            scope.file.charge.add(array.nbytes, "its weights' scales")
        kind, lifetime = _tensor_type(array.dtype), Lifetime.CONSTANT_COPY
        return scope.builder.add(
            Operand(kind, array.shape, lifetime, data=bytes_of(array), name=name)
        )

    name = text(scope.tensor(stored).name)
    return [constant(matrix.weights, name), *map(constant, matrix.for_each_row())]
