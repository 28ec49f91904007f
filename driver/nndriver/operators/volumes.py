"""Convolutions of volumes, which are [batch, depth, height, width, channels]."""

import math

from nndriver.errors import require
from nndriver.model.types import Shape, shape_text
from nndriver.operators.attributes import VolumeWindow
from nndriver.operators.declaration import (
    ACTIVATION,
    F32,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    index_tensor,
)
from nndriver.operators.windows import SAME, VALID

_AXES = ("depth", "height", "width")
_TENSORS = (Data("input", rank=5), Data("filter", rank=5), Data("bias", optional=True))
_OPTIONS = (
    Parameter("padding_scheme", choices=(SAME, VALID)),
    *(Parameter(f"{stem}_{axis}", minimum=1) for stem in ("stride", "dilation") for axis in _AXES),
    ACTIVATION,
)


def _slide(call: Call, volume: Shape) -> tuple[VolumeWindow, Shape]:
    """The filter's window over a volume, and how many positions it has on each axis."""
    strides, dilations = (
        tuple(call.parameters[f"{stem}_{axis}"] for axis in _AXES)
        for stem in ("stride", "dilation")
    )
    before, positions = [], []
    for extent, size, stride, dilation in zip(
        volume, call.shape(1)[:3], strides, dilations, strict=True
    ):
        reach = (size - 1) * dilation + 1
        require(extent + reach < 2**31, f"a window of {reach} is too large")
        if call.parameters["padding_scheme"] == SAME:
            count = -(-extent // stride)
        else:  # LiteRT gives an empty volume if the window overhangs by less than two strides.
            require(reach < extent + 2 * stride, f"a window of {reach} does not fit {extent}")
            count = max((extent - reach) // stride + 1, 0)
        before.append(max((count - 1) * stride + reach - extent, 0) // 2)
        positions.append(count)
    return VolumeWindow(strides, dilations, tuple(before)), tuple(positions)


def _check_channels(call: Call, depth: int, channels: int) -> None:
    data, weights, bias = call.shape(), call.shape(1), call.inputs[2].shape
    require(
        0 not in weights and data[4] == depth,
        f"a filter of {shape_text(weights)} does not fit an input of {shape_text(data)}",
    )
    require(bias is None or math.prod(bias) == channels, f"the bias needs {channels} elements")


def _infer_convolution(call: Call) -> Inferred:
    (batch, *volume, _), (*_, depth, channels) = call.shape(), call.shape(1)
    _check_channels(call, depth, channels)
    require(0 not in volume, "the volume must not be empty")
    window, positions = _slide(call, tuple(volume))
    return Inferred(((batch, *positions, channels),), window)


def _infer_transposed(call: Call) -> Inferred:
    data, (*_, channels, depth) = call.shape(), call.shape(1)
    shape = tuple(call.parameters["output_shape"])
    _check_channels(call, depth, channels)
    fault = f"an input of {shape_text(data)} cannot give an output of {list(shape)}"
    require(len(shape) == 5 and min(shape) >= 0 and shape[::4] == (data[0], channels), fault)
    window, positions = _slide(call, shape[1:4])
    require(positions == data[1:4] and (0 not in positions or 0 in shape), fault)
    return Inferred((shape,), window)


OPERATORS = (
    Operator(
        name="CONV_3D",
        signatures=((*_TENSORS, *_OPTIONS),),
        types=(),
        extended_types=((F32,),),
        infer=_infer_convolution,
    ),
    Operator(
        name="CONV_3D_TRANSPOSE",
        signatures=((*_TENSORS, index_tensor("output_shape"), *_OPTIONS),),
        types=(),
        extended_types=((F32,),),
        infer=_infer_transposed,
    ),
)
