"""Builtins with windows or weights."""

from typing import Any

from nndriver.errors import require
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.converters.registry import (
    activation,
    check_standard_quantization,
    converts,
)
from nndriver.formats.tflite.converters.retyping import computed, layer_inputs
from nndriver.formats.tflite.reader import NotModelled
from nndriver.formats.tflite.scope import SourceOperator
from nndriver.operators.declaration import I32, QI8
from nndriver.operators.windows import SAME, VALID

_PADDING_SCHEMES = {schema.Padding.SAME: SAME, schema.Padding.VALID: VALID}


def padding_and_strides(options: Any) -> tuple[int, int, int]:
    require(options.padding in _PADDING_SCHEMES, f"unknown padding {options.padding}")
    return _PADDING_SCHEMES[options.padding], options.strideW, options.strideH


@converts("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(source: SourceOperator) -> None:
    depthwise, builder = source.name == "DEPTHWISE_CONV_2D", source.builder
    options = source.options("DepthwiseConv2D" if depthwise else "Conv2D")
    # LiteRT takes the depth multiplier from the shapes, which is what 0 asks for.
    multiplier = [0] if depthwise else []
    inputs = [
        *layer_inputs(source, 3, data=0),
        *builder.ints(*padding_and_strides(options), *multiplier, activation(options)),
        *builder.flags(False),
        *builder.ints(options.dilationWFactor, options.dilationHFactor),
    ]
    source.emit(source.name, inputs)


@converts("TRANSPOSE_CONV")
def _transposed_convolution(source: SourceOperator) -> None:
    options, builder = source.options("TransposeConv"), source.builder
    shape, weights, data, bias = layer_inputs(source, 4, data=2)
    parameters = builder.ints(*padding_and_strides(options), activation(options)) + builder.flags(
        False
    )
    source.emit("TRANSPOSE_CONV_2D", [data, weights, bias, shape, *parameters])


@converts("FULLY_CONNECTED")
def _fully_connected(source: SourceOperator) -> None:
    options, builder = source.options("FullyConnected"), source.builder
    if options.weightsFormat != schema.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise NotModelled("its weights are shuffled")
    check_standard_quantization(options)
    flags = builder.flags(options.keepNumDims, options.asymmetricQuantizeInputs)
    source.emit(source.name, source.inputs(3) + builder.ints(activation(options)) + flags)


@converts("BATCH_MATMUL")
def _batch_matmul(source: SourceOperator) -> None:
    options = source.options("BatchMatMul")
    flags = source.builder.flags(options.adjX, options.adjY, options.asymmetricQuantizeInputs)
    factors, results = source.inputs(2), source.outputs()
    is_symmetric = (x.type is QI8 and not x.zero_point for x in map(source.operand, factors))
    if all(is_symmetric) and source.operand(results[0]).type is I32:  # The sums are the result.
        factors = [computed(source.builder, "CAST", [each], I32) for each in factors]
    source.builder.emit(source.name, factors + flags, results)


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(source: SourceOperator) -> None:
    options = source.options("Pool2D")
    window = (*padding_and_strides(options), options.filterWidth, options.filterHeight)
    source.emit(source.name, source.inputs(1) + source.builder.ints(*window, activation(options)))
