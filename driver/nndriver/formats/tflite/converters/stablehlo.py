"""The operators that LiteRT has from StableHLO. It runs a body only if that is one of a few."""

from collections.abc import Sequence
from typing import Any

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.converters.registry import converts
from nndriver.formats.tflite.reader import NotModelled, integers
from nndriver.formats.tflite.scope import SourceOperator
from nndriver.model.types import OperandType
from nndriver.operators.stablehlo import FOLDS

_ARITHMETIC = {
    "STABLEHLO_ADD": "ADD",
    "STABLEHLO_MULTIPLY": "MUL",
    "STABLEHLO_MINIMUM": "MINIMUM",
    "STABLEHLO_MAXIMUM": "MAXIMUM",
}
_ON_BOOLEANS = {
    **dict.fromkeys(("MUL", "MINIMUM", "ALL", "LOGICAL_AND", "STABLEHLO_AND"), "MINIMUM"),
    **dict.fromkeys(("ADD", "MAXIMUM", "ANY", "LOGICAL_OR", "STABLEHLO_OR"), "MAXIMUM"),
}


def _is_boolean(source: SourceOperator, index: int) -> bool:
    return source.operand(index).type is OperandType.TENSOR_BOOL8


def _vectors(source: SourceOperator, *vectors: Sequence[int]) -> list[int]:
    return [source.builder.constant(OperandType.TENSOR_INT64, integers(x)) for x in vectors]


def _body(source: SourceOperator, index: int) -> list[str]:
    file = source.scope.file
    return [file.operator_name(each) for each in file.subgraph(index).operators or ()]


def _fold(source: SourceOperator, data: int, names: list[str]) -> list[int]:
    name = _ARITHMETIC.get(names[0], names[0]) if len(names) == 1 else None
    if name and _is_boolean(source, data):
        name = _ON_BOOLEANS.get(name)
    if name not in FOLDS:
        raise NotModelled(f"it combines elements with {', '.join(names) or 'nothing'}")
    return source.builder.ints(FOLDS.index(name))


@converts(*_ARITHMETIC, "STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT")
def _elementwise(source: SourceOperator) -> None:
    inputs, outputs, name = source.inputs(2), source.outputs(), _ARITHMETIC.get(source.name)
    name, kinds = name or source.name, {source.operand(each).type for each in inputs + outputs}
    if len(kinds) > 1 or kinds.pop().is_quantized:
        raise NotModelled("its tensors are quantized, or differ in type")
    if _is_boolean(source, inputs[0]) and name in _ON_BOOLEANS:
        name = "LOGICAL_AND" if _ON_BOOLEANS[name] == "MINIMUM" else "LOGICAL_OR"
    activation = source.builder.ints(0) if name in ("ADD", "MUL") else []
    source.builder.emit(name, inputs + activation, outputs)


@converts("STABLEHLO_PAD")
def _pad(source: SourceOperator) -> None:
    options = source.options("StablehloPad")
    margins = options.edgePaddingLow, options.edgePaddingHigh, options.interiorPadding
    source.emit(source.name, source.inputs(2) + _vectors(source, *margins))


@converts("DILATE")
def _dilate(source: SourceOperator) -> None:
    data, dilations, value = source.inputs(3)
    source.emit(source.name, [data, value, dilations])


@converts("REDUCE_WINDOW")
def _fold_windows(source: SourceOperator) -> None:
    code, inputs = source.options("ReduceWindow").reduceFunction, source.inputs(5)
    names = [name for name, each in vars(schema.ReduceWindowFunction).items() if each == code]
    source.emit(source.name, inputs + _fold(source, inputs[0], names))


@converts("STABLEHLO_REDUCE_WINDOW")
def _fold_padded_windows(source: SourceOperator) -> None:
    options, inputs = source.options("StablehloReduceWindow"), source.inputs(2)
    rank = len(integers(options.windowDimensions))

    def or_ones(vector: Any) -> tuple[int, ...]:
        return integers(vector) or (1,) * rank

    window = map(
        or_ones, (options.windowDimensions, options.windowStrides, options.windowDilations)
    )
    padding = integers(options.padding) or (0, 0) * rank
    gaps = [max(each, 0) - 1 for each in or_ones(options.baseDilations)]
    fold = _fold(source, inputs[0], _body(source, options.bodySubgraphIndex))
    vectors = _vectors(source, *window, padding[::2], padding[1::2], gaps)
    source.emit(source.name, inputs + vectors + fold)


@converts("STABLEHLO_GATHER")
def _gather(source: SourceOperator) -> None:
    options = source.options("StablehloGather")
    axes = options.offsetDims, options.collapsedSliceDims, options.startIndexMap
    vectors = _vectors(source, *axes, options.sliceSizes)
    source.emit(source.name, source.inputs(2) + vectors + _vector_axis(source, options))


@converts("STABLEHLO_SCATTER")
def _scatter(source: SourceOperator) -> None:
    options, inputs = source.options("StablehloScatter"), source.inputs(3)
    body = _body(source, options.updateComputationSubgraphIndex)
    kind = source.operand(inputs[0]).type
    if body and kind not in (OperandType.TENSOR_FLOAT32, OperandType.TENSOR_INT32):
        raise NotModelled(f"it combines elements of type {kind.dtype}")
    axes = options.updateWindowDims, options.insertedWindowDims, options.scatterDimsToOperandDims
    fold = _fold(source, inputs[0], body or ["REPLACE"])
    source.emit(
        source.name, inputs + _vectors(source, *axes) + _vector_axis(source, options) + fold
    )


def _vector_axis(source: SourceOperator, options: Any) -> list[int]:
    """One that is past int32 is as invalid as the nearest that is not."""
    return source.builder.ints(max(min(options.indexVectorDim, 2**31 - 1), -1))
