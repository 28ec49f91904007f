"""Box selection."""

import math

from nndriver.errors import require
from nndriver.model.types import shape_text
from nndriver.operators.attributes import Detection
from nndriver.operators.declaration import (
    F32,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    flag,
    float_scalar,
)

_COUNTS = ("max_detections", "classes_per_detection", "detections_per_class", "class_count")
_THRESHOLDS = ("score_threshold", "overlap_threshold")
_SCALES = ("y_scale", "x_scale", "height_scale", "width_scale")


def _infer(call: Call) -> Inferred:
    parameters = call.parameters
    options = Detection(
        **{name: parameters[name] for name in (*_COUNTS, "per_class", *_THRESHOLDS)},
        scales=tuple(parameters[name] for name in _SCALES),
    )
    boxes, scores, anchors = (call.shape(position) for position in range(3))
    require(
        boxes[:2] == scores[:2] == (1, anchors[0])
        and boxes[2] >= anchors[1] == 4
        and scores[2] - options.class_count in (0, 1),
        f"boxes {shape_text(boxes)}, scores {shape_text(scores)} and anchors "
        f"{shape_text(anchors)} do not describe one image with {options.class_count} classes",
    )
    require(0 < options.overlap_threshold <= 1, "the overlap threshold must be in (0, 1]")
    require(all(0 < each < math.inf for each in options.scales), "the scales must be above 0")
    count = options.max_detections * options.classes_per_detection
    return Inferred(((1, count, 4), (1, count), (1, count), (1,)), options)


OPERATORS = (
    Operator(
        name="TFLITE_DETECTION_POSTPROCESS",
        signatures=(
            (
                Data("boxes", rank=3),
                Data("scores", rank=3),
                Data("anchors", rank=2),
                *(Parameter(name, minimum=1) for name in _COUNTS),
                flag("per_class"),
                *map(float_scalar, _THRESHOLDS + _SCALES),
            ),
        ),
        types=(),
        extended_types=((F32,),),
        output_counts=(4,),
        infer=_infer,
    ),
)
