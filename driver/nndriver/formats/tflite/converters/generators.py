"""Builtins that make a tensor from a few numbers, and segment sums."""

import numpy as np

from nndriver.formats.tflite.converters.registry import converts
from nndriver.formats.tflite.reader import NotModelled
from nndriver.formats.tflite.scope import SourceOperator
from nndriver.model.types import OperandType


def _common_type(source: SourceOperator, operands: list[int]) -> OperandType:
    kind, *others = {source.operand(index).type for index in operands}
    if others:
        raise NotModelled("its tensors differ in type")
    return kind


@converts("RANGE")
def _range(source: SourceOperator) -> None:
    builder, (start, limit, delta), (output,) = source.builder, source.inputs(3), source.outputs()
    kind = _common_type(source, [start, limit, delta, output])
    if source.operand(start).lifetime.is_constant or kind is OperandType.TENSOR_FLOAT32:
        builder.emit("RANGE", [start, limit, delta], [output])
        return
    # A plan is compiled for each value of a parameter. This way, one serves every start.
    span, offsets = (builder.like(source.operand(output)) for _ in range(2))
    builder.emit("SUB", [limit, start, *builder.ints(0)], [span])
    builder.emit("RANGE", [builder.constant(kind, 0), span, delta], [offsets])
    builder.emit("ADD", [offsets, start, *builder.ints(0)], [output])


@converts("BROADCAST_ARGS")
def _broadcast_shape(source: SourceOperator) -> None:
    inputs, outputs = source.inputs(2), source.outputs()
    _common_type(source, inputs + outputs)
    source.builder.emit(source.name, inputs, outputs)


@converts("ONE_HOT")
def _one_hot(source: SourceOperator) -> None:
    source.emit(source.name, source.inputs(4) + source.builder.ints(source.options("OneHot").axis))


@converts("SEGMENT_SUM")
def _segment_sum(source: SourceOperator) -> None:
    """Stored ids give the output's shape before the run, so the model need not be cut there."""
    inputs = source.inputs(2)
    ids = source.operand(inputs[1])
    if ids.lifetime.is_constant and ids.type is OperandType.TENSOR_INT32 and ids.value().ndim == 1:
        steps = np.diff(ids.value(), prepend=-1)
        if np.isin(steps, (0, 1)).all() and steps[:1].all():
            count = source.builder.constant(ids.type, steps.sum())
            return source.emit("UNSORTED_SEGMENT_SUM", [*inputs, count])
    source.emit(source.name, inputs)
