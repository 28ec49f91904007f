"""Layers with seeded weights, in float or quantized form."""

import numpy as np

from nndriver.model.types import OperandType
from tests.support.models import F32, I32, NONE, PER_CHANNEL, QI8, QU8, SAME, noise

KINDS = {"float": (F32,), "uint8": (QU8, 0.05, 119), "int8": (QI8, 0.05, -7)}


def weights_and_bias(b, source, shape, axis, at_run_time):
    """Scaled so that a quantized result neither vanishes nor saturates."""
    data, channels = b.operands[source], shape[axis]
    scale = 0.5 / 64 / np.sqrt(np.prod(shape) / channels)
    bias = noise((channels,), np.int8).astype(np.int32) * 9
    if data["type"] == QU8:
        parts = [
            (noise(shape, np.uint8), (QU8, scale, 135), {}),
            (bias, (I32, scale * data["scale"]), {}),
        ]
    elif data["type"] == QI8:
        scales = {"scales": list(np.linspace(0.5, 2, channels) * scale), "channel_dim": axis}
        parts = [
            (noise(shape, np.int8), (PER_CHANNEL,), {"channel_quant": scales}),
            (bias, (I32,), {}),
        ]
    else:
        dtype = OperandType[data["type"]].dtype
        parts = [(noise(each, dtype), (data["type"],), {}) for each in (shape, (channels,))]
    weights, (bias, bias_kind, _) = parts
    made = b.input(shape, *weights[1], **weights[2]) if at_run_time else None
    return made or b.constant(weights[0], *weights[1], **weights[2]), b.constant(bias, *bias_kind)


def conv(b, x, depth, channels, size=(1, 1), stride=1, dilation=1, activation=NONE, late=False):
    tensors = weights_and_bias(b, x, (channels, *size, depth), 0, late)
    return b.op("CONV_2D", x, *tensors, SAME, stride, stride, activation, False, dilation, dilation)


def depthwise(b, x, depth, multiplier=1, size=(3, 3), stride=1, dilation=1, activation=NONE):
    tensors = weights_and_bias(b, x, (1, *size, depth * multiplier), 3, False)
    parameters = (SAME, stride, stride, multiplier, activation, False, dilation, dilation)
    return b.op("DEPTHWISE_CONV_2D", x, *tensors, *parameters)
