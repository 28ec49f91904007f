"""Operators that multiply by weights and add a bias."""

import math
from collections.abc import Callable

from nndriver.errors import require
from nndriver.model.types import Lifetime, OperandType, shape_text
from nndriver.operators.declaration import (
    ACTIVATION,
    FLOATS,
    I32,
    NCHW,
    PER_CHANNEL,
    QUANT8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    Signature,
    uniform,
    with_optional,
)
from nndriver.operators.windows import DILATIONS, PADDINGS, STRIDES, slide

_TYPES = (*uniform(FLOATS, 4), *((kind, kind, I32, kind) for kind in QUANT8))
_PER_CHANNEL_TYPES = tuple((kind, PER_CHANNEL, I32, kind) for kind in QUANT8)
_BIAS = Data("bias", rank=1, optional=True)


def _weight_rules(channel_axis: int) -> Callable[[Call], None]:
    def check(call: Call) -> None:
        data, weights, bias = call.inputs
        has_bias = bias.lifetime is not Lifetime.NO_VALUE
        require(has_bias or call.extended, "the bias cannot be omitted")
        if weights.channels is not None:
            require(
                weights.channels.axis == channel_axis,
                f"the weights must be quantized along dimension {channel_axis}",
            )
            require(call.extended or bias.scale == 0, "a per-channel bias needs a scale of 0")
        elif data.type.is_quantized and has_bias:
            wanted = data.scale * weights.scale
            require(
                abs(bias.scale - wanted) <= 0.02 * call.outputs[0].scale,  # As LiteRT allows.
                f"the bias has scale {bias.scale:g}, not input scale * weight scale ({wanted:g})",
            )

    return check


def _check_bias(call: Call, channels: int) -> None:
    shape = call.inputs[2].shape
    require(
        shape in (None, (channels,)),
        f"the bias has shape {shape_text(shape)}, but there are {channels} output channels",
    )


def _infer_convolution(call: Call) -> Inferred:
    batch, _, _, depth = call.shape()
    channels, height, width, filter_depth = call.shape(1)
    require(
        depth == filter_depth > 0,
        f"the input has {depth} channels, but the filter takes {filter_depth}",
    )
    _check_bias(call, channels)
    window, positions = slide(call, (height, width))
    return Inferred(((batch, *positions, channels),), window)


def _infer_depthwise(call: Call) -> Inferred:
    batch, _, _, depth = call.shape()
    one, height, width, channels = call.shape(1)
    require(one == 1, f"the filter's first dimension must be 1, not {one}")
    require(depth > 0, "the input has no channels")
    multiplier = call.parameters["depth_multiplier"]
    if call.extended and multiplier == 0:
        multiplier = channels // depth
    require(
        channels == depth * multiplier > 0,
        f"the filter has {channels} channels, not {depth} times the multiplier {multiplier}",
    )
    _check_bias(call, channels)
    window, positions = slide(call, (height, width))
    return Inferred(((batch, *positions, channels),), window)


def _infer_fully_connected(call: Call) -> Inferred:
    shape = call.shape()
    units, depth = call.shape(1)
    require(len(shape) >= 2 or call.extended, "the input needs a rank of 2 or more")
    require(
        depth > 0 and math.prod(shape) % depth == 0,
        f"an input of {shape_text(shape)} is not made of rows of {depth}, as the weights need",
    )
    _check_bias(call, units)
    if call.parameters["keep_dimensions"]:
        require(shape[-1:] == (depth,), f"the input's last dimension must be {depth}")
        return Inferred(((*shape[:-1], units),))
    return Inferred(((math.prod(shape) // depth, units),))


def _convolution_signatures(*extra: Parameter) -> tuple[Signature, ...]:
    tensors = (Data("input", rank=4), Data("filter", rank=4), _BIAS)
    return tuple(
        signature
        for padding in PADDINGS
        for signature in with_optional(
            (*tensors, *padding, *STRIDES, *extra, ACTIVATION), (NCHW,), DILATIONS
        )
    )


_FULLY_CONNECTED = (Data("input"), Data("weights", rank=2), _BIAS, ACTIVATION)

OPERATORS = (
    Operator(
        name="CONV_2D",
        signatures=_convolution_signatures(),
        types=_TYPES + _PER_CHANNEL_TYPES,
        check_quantization=_weight_rules(channel_axis=0),
        infer=_infer_convolution,
    ),
    Operator(
        name="DEPTHWISE_CONV_2D",
        signatures=_convolution_signatures(Parameter("depth_multiplier", minimum=0)),
        types=_TYPES + _PER_CHANNEL_TYPES,
        check_quantization=_weight_rules(channel_axis=3),
        infer=_infer_depthwise,
    ),
    Operator(
        name="FULLY_CONNECTED",
        signatures=(_FULLY_CONNECTED,),
        extended_signatures=(
            (*_FULLY_CONNECTED, Parameter("keep_dimensions", (OperandType.BOOL,), default=False)),
        ),
        types=_TYPES,
        extended_types=_PER_CHANNEL_TYPES,
        max_rank=4,
        check_quantization=_weight_rules(channel_axis=0),
        infer=_infer_fully_connected,
    ),
)
