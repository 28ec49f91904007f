"""Operators that work on each of a list of boxes. A box is a row of (x1, y1, x2, y2)."""

import math
from collections.abc import Callable

import numpy as np

from nndriver.errors import require
from nndriver.model.types import OperandType, Shape, shape_text
from nndriver.operators.attributes import Keypoints, Regions
from nndriver.operators.declaration import (
    FLOATS,
    I32,
    NCHW,
    QI16,
    QUANT8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    Signature,
    flag,
    float_scalar,
    keeps_quantization,
)

QU16 = OperandType.TENSOR_QUANT16_ASYMM
VALUES_AND_BOXES = (*((kind, kind) for kind in FLOATS), *((kind, QU16) for kind in QUANT8))
"""Each type of scores, deltas or features, with the type of the boxes beside it."""

BOXES, BATCHES = Data("boxes", rank=2), Data("batches", rank=1)
STRIDES = (float_scalar("stride_height"), float_scalar("stride_width"))
CHANNELS_FIRST = flag("channels_first")
"""The NCHW layout, for operators whose output is no image. Lowering leaves it to the backend."""

_MAX_SAMPLES = 2**12
_MAX_SAMPLES_IN_BIN = _MAX_SAMPLES**2


def check_coordinates(call: Call) -> None:
    for each in call.inputs + call.outputs:
        require(
            each.type not in (QU16, QI16) or (each.scale, each.zero_point) == (0.125, 0),
            "quantized coordinates need scale 1/8 and zero point 0, "
            f"not ({each.scale:g}, {each.zero_point})",
        )


def check_moved_values(call: Call) -> None:
    """For operators whose first output holds values of their first input."""
    check_coordinates(call)
    keeps_quantization(Call(call.inputs[:1], call.outputs[:1], {}, call.extended))


def expect_shape(call: Call, position: int, name: str, wanted: Shape) -> None:
    found = call.shape(position)
    require(found == wanted, f"the {name} must be {shape_text(wanted)}, not {shape_text(found)}")


def strides(call: Call) -> tuple[float, float]:
    height, width = (call.parameters[each.name] for each in STRIDES)
    require(
        all(2**-126 <= each < math.inf for each in (height, width)),
        f"the strides must be above 0, not {height} and {width}",
    )
    return height, width


def as_nhwc(call: Call, position: int) -> Shape:
    shape = call.shape(position)
    return (shape[0], *shape[2:], shape[1]) if call.parameters[CHANNELS_FIRST.name] else shape


def _infer_pooling(call: Call) -> Inferred:
    parameters, (batch, *image, depth), count = call.parameters, call.shape(), call.shape(1)[0]
    expect_shape(call, 1, "boxes", (count, 4))
    expect_shape(call, 2, "batch indexes", (count,))
    require(not count or min(batch, *image) > 0, "the feature map is empty")
    size = parameters["height"], parameters["width"]
    samples = parameters.get("samples_down", 0), parameters.get("samples_across", 0)
    if "samples_down" in parameters:
        most = (n or extent // bins for n, extent, bins in zip(samples, image, size, strict=True))
        require(
            max(samples) <= _MAX_SAMPLES and math.prod(most) <= _MAX_SAMPLES_IN_BIN,
            f"a bin may have at most {_MAX_SAMPLES} by {_MAX_SAMPLES} sampling points",
        )
    down, across = (float(1 / np.float32(each)) for each in strides(call))
    return Inferred(((count, *size, depth),), Regions((down, across), samples))


def _pooling(name: str, sampling: Signature, rule: Callable[[Call], None]) -> Operator:
    size = Parameter("height", minimum=1), Parameter("width", minimum=1)
    return Operator(
        name=name,
        signatures=((Data("input", rank=4), BOXES, BATCHES, *size, *STRIDES, *sampling, NCHW),),
        types=tuple((kind, boxes, I32, kind) for kind, boxes in VALUES_AND_BOXES),
        check_quantization=rule,
        infer=_infer_pooling,
    )


def _infer_transform(call: Call) -> Inferred:
    count, classes, images = call.shape()[0], call.shape(1)[1] // 4, call.shape(3)[0]
    expect_shape(call, 0, "boxes", (count, 4))
    expect_shape(call, 1, "deltas", (count, 4 * max(classes, 1)))
    expect_shape(call, 2, "batch indexes", (count,))
    expect_shape(call, 3, "image sizes", (max(images, 1), 2))
    return Inferred((call.shape(1),))


def _infer_keypoints(call: Call) -> Inferred:
    count, height, width, keypoints = as_nhwc(call, 0)
    require(
        height == width >= 2, f"a heatmap must be a square of 2 or more, not {height} by {width}"
    )
    expect_shape(call, 1, "boxes", (count, 4))
    shapes = (count, keypoints), (count, keypoints, 2)
    return Inferred(shapes, Keypoints(call.parameters[CHANNELS_FIRST.name]))


OPERATORS = (
    _pooling(
        "ROI_ALIGN",
        (Parameter("samples_down", minimum=0), Parameter("samples_across", minimum=0)),
        check_coordinates,
    ),
    _pooling("ROI_POOLING", (), check_moved_values),
    Operator(
        name="AXIS_ALIGNED_BBOX_TRANSFORM",
        signatures=((BOXES, Data("deltas", rank=2), BATCHES, Data("image_sizes", rank=2)),),
        types=tuple((boxes, kind, I32, boxes, boxes) for kind, boxes in VALUES_AND_BOXES),
        check_quantization=check_coordinates,
        infer=_infer_transform,
    ),
    Operator(
        name="HEATMAP_MAX_KEYPOINT",
        signatures=((Data("heatmaps", rank=4), BOXES, CHANNELS_FIRST),),
        types=tuple(pair * 2 for pair in VALUES_AND_BOXES),
        output_counts=(2,),
        check_quantization=check_coordinates,
        infer=_infer_keypoints,
    ),
)
