"""Operators that multiply by weights and add a bias."""

import math
from collections.abc import Callable

import numpy as np

from nndriver.errors import require
from nndriver.model.types import Lifetime, Shape, shape_text
from nndriver.operators.attributes import Dense, MatrixProduct, Window
from nndriver.operators.declaration import (
    ACTIVATION,
    F32,
    FLOATS,
    I32,
    I64,
    NCHW,
    PER_CHANNEL,
    QI8,
    QI16,
    QUANT8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    Signature,
    flag,
    index_tensor,
    uniform,
    with_optional,
)
from nndriver.operators.windows import DILATIONS, PADDINGS, SAME, STRIDES, slide

_TYPES = (*uniform(FLOATS, 4), *((kind, kind, I32, kind) for kind in QUANT8))
_PER_CHANNEL_TYPES = tuple((kind, PER_CHANNEL, I32, kind) for kind in QUANT8)
_HYBRID_AND_INT16_TYPES = tuple(
    (data, weights, bias, data)
    for weights in (QI8, PER_CHANNEL)
    for data, bias in ((F32, F32), (QI16, I64), (QI16, I32))
)
_INT16_WEIGHT_TYPES = tuple((QI16, QI16, bias, QI16) for bias in (I32, I64))
_BIAS = Data("bias", rank=1, optional=True)
_IMAGE_AND_FILTER = (Data("input", rank=4), Data("filter", rank=4), _BIAS)


def _weight_rules(channel_axis: int) -> Callable[[Call], None]:
    def check(call: Call) -> None:
        data, weights, bias = call.inputs
        has_bias = bias.lifetime is not Lifetime.NO_VALUE
        require(has_bias or call.extended, "the bias cannot be omitted")
        if data.type in (F32, QI16):
            require(weights.zero_point == 0, "the weights must be symmetric")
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
    shape = call.inputs[-1].shape
    require(
        shape in (None, (channels,)),
        f"the bias has shape {shape_text(shape)}, but there are {channels} output channels",
    )


def _infer_convolution(call: Call) -> Inferred:
    batch, _, _, depth = call.shape()
    channels, height, width, filter_depth = call.shape(1)
    # A .tflite file leaves the number of groups to the shapes.
    groups = call.parameters.get("groups", depth // max(filter_depth, 1) if call.extended else 1)
    require(
        depth == filter_depth * groups > 0 and channels % groups == 0,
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


def dense_shape(call: Call, units: int, depth: int) -> Shape:
    """The result of a fully connected layer, whose last data input is its bias."""
    shape = call.shape()
    require(len(shape) >= 2 or call.extended, "the input needs a rank of 2 or more")
    is_empty = call.extended and shape[-1:] == (depth,) == (0,)
    require(
        is_empty or (depth > 0 and math.prod(shape) % depth == 0),
        f"an input of {shape_text(shape)} is not made of rows of {depth}, as the weights need",
    )
    _check_bias(call, units)
    if call.parameters["keep_dimensions"]:
        require(shape[-1:] == (depth,), f"the input's last dimension must be {depth}")
        return (*shape[:-1], units)
    return math.prod(shape[:-1]) if is_empty else math.prod(shape) // depth, units


def _infer_fully_connected(call: Call) -> Inferred:
    shape = dense_shape(call, *call.shape(1))
    return Inferred((shape,), Dense(call.parameters["asymmetric_inputs"]))


def _infer_transposed(call: Call) -> Inferred:
    parameters = call.parameters
    batch, *image, depth = call.shape()
    channels, height, width, filter_depth = call.shape(1)
    require(
        depth == filter_depth and min(depth, height, width, *image) > 0,
        f"the input {shape_text(call.shape())} does not fit the filter {shape_text(call.shape(1))}",
    )
    _check_bias(call, channels)
    stated = parameters["output_shape"]
    require(len(stated) in (0, 4), f"the output shape {stated} needs four extents")
    require(
        call.extended
        or not stated
        or [stated[0], stated[1 if parameters["nchw"] else 3]] == [batch, channels],
        f"the output shape {stated} needs a batch of {batch} and {channels} channels",
    )
    stride = parameters["stride_height"], parameters["stride_width"]
    before, extents = [], []
    for axis, (size, sides) in enumerate([(height, ("top", "bottom")), (width, ("left", "right"))]):
        extent = (image[axis] - 1) * stride[axis] + size
        head = 0
        if "padding_scheme" not in parameters:
            head, tail = (parameters[f"pad_{side}"] for side in sides)
            extent -= head + tail
        else:
            same = parameters["padding_scheme"] == SAME
            if stated:
                extent = stated[axis + (2 if parameters["nchw"] else 1)]
            elif same:
                extent = image[axis] * stride[axis]
            if same:  # The padding of the convolution that this is the transpose of.
                head = max((extent - 1) // stride[axis] * stride[axis] + size - extent, 0) // 2
        require(extent > 0, f"the output would have an extent of {extent}")
        before.append(head)
        extents.append(extent)
    window = Window((height, width), stride, before=(before[0], before[1]))
    return Inferred(((batch, *extents, channels),), window)


def _infer_batch_matmul(call: Call) -> Inferred:
    first, second = call.shape(), call.shape(1)
    options = MatrixProduct(
        *(call.parameters[name] for name in ("adj_x", "adj_y", "asymmetric_inputs"))
    )
    both = f"shapes {shape_text(first)} and {shape_text(second)}"
    require(min(len(first), len(second)) >= 2, f"{both} need ranks of 2 or more")
    rows, depth = first[:-3:-1] if options.transpose_first else first[-2:]
    other_depth, columns = second[:-3:-1] if options.transpose_second else second[-2:]
    pairs = zip(first[-3::-1], second[-3::-1], strict=False)
    require(
        depth == other_depth
        and (depth or call.extended)
        and all(a == b or 1 in (a, b) for a, b in pairs),
        f"{both} cannot be multiplied",
    )
    return Inferred(((*np.broadcast_shapes(first[:-2], second[:-2]), rows, columns),), options)


def _convolution_signatures(*extra: Parameter) -> tuple[Signature, ...]:
    return tuple(
        signature
        for padding in PADDINGS
        for signature in with_optional(
            (*_IMAGE_AND_FILTER, *padding, *STRIDES, *extra, ACTIVATION), (NCHW,), DILATIONS
        )
    )


_MATRICES = (Data("first"), Data("second"), flag("adj_x"), flag("adj_y"))
_FULLY_CONNECTED = (Data("input"), Data("weights", rank=2), _BIAS, ACTIVATION)

OPERATORS = (
    Operator(
        name="CONV_2D",
        signatures=_convolution_signatures(),
        types=_TYPES + _PER_CHANNEL_TYPES,
        extended_types=_HYBRID_AND_INT16_TYPES,
        check_quantization=_weight_rules(channel_axis=0),
        infer=_infer_convolution,
    ),
    Operator(
        name="DEPTHWISE_CONV_2D",
        signatures=_convolution_signatures(Parameter("depth_multiplier", minimum=0)),
        types=_TYPES + _PER_CHANNEL_TYPES,
        extended_types=_HYBRID_AND_INT16_TYPES,
        check_quantization=_weight_rules(channel_axis=3),
        infer=_infer_depthwise,
    ),
    Operator(
        name="GROUPED_CONV_2D",
        lowers_to="CONV_2D",
        signatures=tuple(
            (
                *_IMAGE_AND_FILTER,
                *padding,
                *STRIDES,
                Parameter("groups", minimum=1),
                ACTIVATION,
                NCHW,
            )
            for padding in PADDINGS
        ),
        types=_TYPES + _PER_CHANNEL_TYPES,
        check_quantization=_weight_rules(channel_axis=0),
        infer=_infer_convolution,
    ),
    Operator(
        name="TRANSPOSE_CONV_2D",
        signatures=tuple(
            (*_IMAGE_AND_FILTER, *padding, *STRIDES, ACTIVATION, NCHW)
            for padding in (PADDINGS[0], (index_tensor("output_shape", default=()), *PADDINGS[1]))
        ),
        types=_TYPES + _PER_CHANNEL_TYPES,
        extended_types=_HYBRID_AND_INT16_TYPES,
        check_quantization=_weight_rules(channel_axis=0),
        infer=_infer_transposed,
    ),
    Operator(
        name="BATCH_MATMUL",
        signatures=(_MATRICES,),  # Android needs both flags, though it calls them optional.
        extended_signatures=(
            _MATRICES[:2],
            _MATRICES[:3],
            (*_MATRICES, flag("asymmetric_inputs")),
        ),
        types=uniform((*FLOATS, QI8, I32), 3),
        extended_types=((F32, QI8, F32), (QI16, QI16, QI16), (QI16, QI8, QI16)),
        max_rank=4,
        infer=_infer_batch_matmul,
    ),
    Operator(
        name="FULLY_CONNECTED",
        signatures=(_FULLY_CONNECTED,),
        extended_signatures=(
            (*_FULLY_CONNECTED, flag("keep_dimensions"), flag("asymmetric_inputs")),
        ),
        types=_TYPES,
        extended_types=_PER_CHANNEL_TYPES + _HYBRID_AND_INT16_TYPES + _INT16_WEIGHT_TYPES,
        max_rank=4,
        check_quantization=_weight_rules(channel_axis=0),
        infer=_infer_fully_connected,
    ),
)
