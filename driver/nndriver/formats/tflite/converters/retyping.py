"""Rewrites that bring an operator's operands to types that its declaration takes."""

from dataclasses import replace

import numpy as np

from nndriver.formats.tflite.builder import SubgraphBuilder
from nndriver.formats.tflite.narrow import is_narrow, read_matrix
from nndriver.formats.tflite.reader import NotModelled, integers, type_name
from nndriver.formats.tflite.scope import SourceOperator
from nndriver.model.subgraph import Operand
from nndriver.model.types import Lifetime, OperandType
from nndriver.operators.declaration import F32, I32


def computed(builder: SubgraphBuilder, name: str, inputs: list[int], kind: OperandType) -> int:
    """Emits an operation whose result has a plain type."""
    result = builder.add(Operand(kind, None, Lifetime.TEMPORARY_VARIABLE))
    builder.emit(name, inputs, [result])
    return result


def wide_indexes(builder: SubgraphBuilder, index: int) -> int:
    """int16 indexes as int32."""
    if builder.operands[index].type is not OperandType.TENSOR_INT16:
        return index
    return computed(builder, "CAST", [index], I32)


def float_weights(source: SourceOperator, position: int) -> int:
    """A narrow constant in float32, for the types of which LiteRT misreads some."""
    scope, index = source.scope.origin(source.input_tensors[position])
    if not is_narrow(scope, index):
        raise NotModelled("it does not take weights of that type")
    matrix = read_matrix(scope, index)
    scope.file.charge.add(4 * len(matrix.weights) * matrix.depth, "its weights in float32")
    scope.file.runs_alike_in_litert = False
    return source.builder.constant(F32, matrix.widened().reshape(scope.tensor(index).shape))


def layer_inputs(source: SourceOperator, count: int, data: int) -> list[int]:
    """A convolution's inputs. Beside float data, weights that are not bytes become float32."""
    scope, tensors = source.scope, (*source.input_tensors, -1)[:count]
    if len(source.input_tensors) not in (count - 1, count) or -1 in (tensors[data], tensors[1]):
        return source.inputs(count)
    types = [type_name(scope.tensor(tensors[position])) for position in (data, 1)]
    if types[0] != "FLOAT32" or types[1] not in ("INT2", "UINT4", "FLOAT16", "BFLOAT16"):
        return source.inputs(count)
    return [float_weights(source, 1) if at == 1 else scope.read(x) for at, x in enumerate(tensors)]


def _int32_quantization(source: SourceOperator, tensor: int) -> tuple[float, int]:
    given = source.scope.tensor(tensor).quantization
    if given is None or given.scale is None or len(given.scale) != 1 or not given.scale[0] > 0:
        raise NotModelled("its int32 tensor needs one scale")
    return float(given.scale[0]), next(iter(integers(given.zeroPoint)), 0)


def dequantized_int32(source: SourceOperator, data: int) -> int:
    """float32 has more bits than any type to which this is then quantized."""
    builder, (scale, zero_point) = (
        source.builder,
        _int32_quantization(source, source.input_tensors[0]),
    )
    if zero_point:
        raise NotModelled("its int32 input has a zero point")
    factors = [computed(builder, "CAST", [data], F32), builder.constant(F32, scale)]
    return computed(builder, "MUL", factors + builder.ints(0), F32)


def requantize_to_int32(source: SourceOperator, data: int, result: int) -> None:
    """By a table of every input, as the result has more bits than float32."""
    builder, operand = source.builder, source.operand(data)
    scale, zero_point = _int32_quantization(source, source.output_tensors[0])
    codes, limits = np.iinfo(operand.type.dtype), np.iinfo(np.int32)
    source.scope.file.charge.add(4 * 2**codes.bits, "its table")
    steps = (np.arange(codes.min, codes.max + 1) - operand.zero_point) * (operand.scale / scale)
    table = builder.constant(I32, np.clip(np.rint(steps) + zero_point, limits.min, limits.max))
    terms = [computed(builder, "CAST", [data], I32), builder.constant(I32, -codes.min)]
    rows = computed(builder, "ADD", terms + builder.ints(0), I32)
    builder.operands[result] = replace(source.operand(result), scale=0.0)
    builder.emit("GATHER", [table, *builder.ints(0), rows], [result])
