"""Convolutions of volumes."""

from nndriver.formats.tflite.converters.layers import padding_and_strides
from nndriver.formats.tflite.converters.registry import activation, converts
from nndriver.formats.tflite.scope import SourceOperator


@converts("CONV_3D", "CONV_3D_TRANSPOSE")
def _convolution(source: SourceOperator) -> None:
    options = source.options("Conv3D")
    if source.name == "CONV_3D":
        tensors = source.inputs(3)
    else:
        shape, weights, data, bias = source.inputs(4)
        tensors = [data, weights, bias, shape]
    padding, across, down = padding_and_strides(options)
    dilations = options.dilationDFactor, options.dilationHFactor, options.dilationWFactor
    numbers = padding, options.strideD, down, across, *dilations, activation(options)
    source.emit(source.name, tensors + source.builder.ints(*numbers))
