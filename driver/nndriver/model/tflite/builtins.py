"""One converter for each .tflite builtin operator that the driver models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from nndriver.errors import require
from nndriver.model.tflite.builder import SubgraphBuilder
from nndriver.model.tflite.reader import integers
from nndriver.model.types import Lifetime, OperandType


class NotModelled(Exception):
    """A variant of an operator that has no counterpart here. Raised before anything is emitted."""


@dataclass(frozen=True)
class SourceOperator:
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    raw_options: Any

    def options(self, table: str) -> Any:
        """The schema's `<table>Options`, with its defaults where the file has none."""
        kind = getattr(schema, f"{table}OptionsT")
        return self.raw_options if isinstance(self.raw_options, kind) else kind()


Converter = Callable[[SourceOperator, SubgraphBuilder], None]
CONVERTERS: dict[str, Converter] = {}

_PADDING_SCHEMES = {schema.Padding.SAME: 1, schema.Padding.VALID: 2}


def _converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def _activation(options: Any) -> int:
    """NONE, RELU, RELU_N1_TO_1 and RELU6 have the HAL's codes."""
    code: int = options.fusedActivationFunction
    if code > schema.ActivationFunctionType.RELU6:
        raise NotModelled(f"with fused activation {code}")
    return code


def _padding(options: Any) -> int:
    require(options.padding in _PADDING_SCHEMES, f"unknown padding {options.padding}")
    return _PADDING_SCHEMES[options.padding]


def _emit(
    kind: str, source: SourceOperator, builder: SubgraphBuilder, extra: Sequence[int] = ()
) -> None:
    builder.emit(kind, [*source.inputs, *extra], source.outputs)


_RENAMED = {"RELU_N1_TO_1": "RELU1"}


@_converts(
    "LOGISTIC", "MAXIMUM", "MINIMUM", "NEG", "PAD", "POW", "PRELU", "QUANTIZE", "RELU", "RELU6",
    "RELU_N1_TO_1", "RSQRT", "TANH", "TRANSPOSE",
)  # fmt: skip
def _same_operands(source: SourceOperator, builder: SubgraphBuilder) -> None:
    _emit(_RENAMED.get(source.name, source.name), source, builder)


@_converts("ADD", "SUB", "MUL", "DIV")
def _arithmetic(source: SourceOperator, builder: SubgraphBuilder) -> None:
    options = source.options(source.name.title())
    if source.name == "DIV" and builder.operands[source.inputs[0]].type.dtype.kind != "f":
        raise NotModelled("on integers")  # LiteRT truncates, and the HAL floors.
    _emit(source.name, source, builder, builder.ints(_activation(options)))


def _weighted_inputs(source: SourceOperator, builder: SubgraphBuilder) -> list[int]:
    data, weights, *bias = source.inputs
    kinds = [builder.operands[index].type for index in (data, weights)]
    if kinds[1].is_quantized and not kinds[0].is_quantized:
        raise NotModelled("with float data and quantized weights")
    if kinds[0] is OperandType.TENSOR_QUANT16_SYMM:
        raise NotModelled("on int16")
    return [data, weights, *(bias or [builder.omitted(OperandType.TENSOR_FLOAT32)])]


@_converts("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(source: SourceOperator, builder: SubgraphBuilder) -> None:
    depthwise = source.name == "DEPTHWISE_CONV_2D"
    options = source.options("DepthwiseConv2D" if depthwise else "Conv2D")
    # LiteRT takes the depth multiplier from the shapes, which is what 0 asks for.
    multiplier = [0] if depthwise else []
    inputs = [
        *_weighted_inputs(source, builder),
        *builder.ints(_padding(options), options.strideW, options.strideH, *multiplier),
        *builder.ints(_activation(options)),
        builder.flag(False),
        *builder.ints(options.dilationWFactor, options.dilationHFactor),
    ]
    builder.emit(source.name, inputs, source.outputs)


@_converts("FULLY_CONNECTED")
def _fully_connected(source: SourceOperator, builder: SubgraphBuilder) -> None:
    options = source.options("FullyConnected")
    if options.weightsFormat != schema.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise NotModelled("with shuffled weights")
    inputs = [
        *_weighted_inputs(source, builder),
        *builder.ints(_activation(options)),
        builder.flag(options.keepNumDims),
    ]
    builder.emit(source.name, inputs, source.outputs)


@_converts("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(source: SourceOperator, builder: SubgraphBuilder) -> None:
    options = source.options("Pool2D")
    window = (options.strideW, options.strideH, options.filterWidth, options.filterHeight)
    parameters = builder.ints(_padding(options), *window, _activation(options))
    _emit(source.name, source, builder, parameters)


@_converts("MEAN")
def _mean(source: SourceOperator, builder: SubgraphBuilder) -> None:
    _emit("MEAN", source, builder, builder.ints(source.options("Reducer").keepDims))


@_converts("SOFTMAX")
def _softmax(source: SourceOperator, builder: SubgraphBuilder) -> None:
    beta = source.options("Softmax").beta
    _emit("SOFTMAX", source, builder, [builder.constant(OperandType.FLOAT32, beta)])


@_converts("CONCATENATION")
def _concatenation(source: SourceOperator, builder: SubgraphBuilder) -> None:
    options = source.options("Concatenation")
    if _activation(options):
        raise NotModelled("with a fused activation")
    _emit("CONCATENATION", source, builder, builder.ints(options.axis))


@_converts("RESHAPE")
def _reshape(source: SourceOperator, builder: SubgraphBuilder) -> None:
    data, *rest = source.inputs
    given = builder.operands[rest[0]] if rest else None
    if given and given.lifetime is not Lifetime.NO_VALUE and len(given.default_shape or ()) == 1:
        shape = rest[0]
    else:
        extents = integers(source.options("Reshape").newShape)
        # Old converters wrote a scalar's shape as [0].
        shape = builder.constant(OperandType.TENSOR_INT32, () if extents == (0,) else extents)
    builder.emit("RESHAPE", [data, shape], source.outputs)


@_converts("SPACE_TO_DEPTH")
def _space_to_depth(source: SourceOperator, builder: SubgraphBuilder) -> None:
    block = source.options("SpaceToDepth").blockSize
    _emit("SPACE_TO_DEPTH", source, builder, builder.ints(block))


@_converts("BATCH_TO_SPACE_ND")
def _batch_to_space(source: SourceOperator, builder: SubgraphBuilder) -> None:
    data, block, crops = source.inputs
    builder.emit("BATCH_TO_SPACE_ND", [data, block, builder.flag(False), crops], source.outputs)


@_converts("PADV2")
def _pad_with_value(source: SourceOperator, builder: SubgraphBuilder) -> None:
    _emit("PAD_V2" if len(source.inputs) == 3 else "PAD", source, builder)


@_converts("DEQUANTIZE")
def _dequantize(source: SourceOperator, builder: SubgraphBuilder) -> None:
    (index,), (target,) = source.inputs, source.outputs
    stored, result = builder.operands[index], builder.operands[target]
    if not (
        stored.lifetime.is_constant
        and stored.type is OperandType.TENSOR_FLOAT16
        and result.type is OperandType.TENSOR_FLOAT32
    ):
        _emit("DEQUANTIZE", source, builder)
        return
    # Half-precision weights are a way of storing, not an operation of the model.
    data = stored.value().astype(np.float32).tobytes()
    builder.operands[target] = replace(
        result, shape=stored.shape, lifetime=Lifetime.CONSTANT_COPY, data=data
    )
