"""Box selection."""

import math

from nndriver.errors import require
from nndriver.model.types import UNKNOWN, OperandType, Shape, shape_text
from nndriver.operators.attributes import Detection, Overlaps, Proposals, Suppression
from nndriver.operators.declaration import (
    F32,
    FLOATS,
    I32,
    QI16,
    QUANT8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    flag,
    float_scalar,
)
from nndriver.operators.regions import (
    BATCHES,
    BOXES,
    CHANNELS_FIRST,
    QU16,
    STRIDES,
    VALUES_AND_BOXES,
    as_nhwc,
    check_moved_values,
    expect_shape,
    strides,
)

_COUNTS = ("max_detections", "classes_per_detection", "detections_per_class", "class_count")
_THRESHOLDS = ("score_threshold", "overlap_threshold")
_OVERLAPS = ("overlap_threshold", "score_threshold", "sigma")
_SCALES = ("y_scale", "x_scale", "height_scale", "width_scale")
_ANCHORS = Data("anchors", rank=2)


def _scales(call: Call) -> tuple[float, ...]:
    scales = tuple(call.parameters[name] for name in _SCALES)
    require(all(0 < each < math.inf for each in scales), "the scales must be above 0")
    return scales


def _infer_tflite_detection(call: Call) -> Inferred:
    options = Detection(
        **{name: call.parameters[name] for name in (*_COUNTS, "per_class", *_THRESHOLDS)},
        scales=_scales(call),
    )
    boxes, scores, anchors = (call.shape(position) for position in range(3))
    images = max(boxes[0], 1)  # LiteRT takes only one. More come from `with_batch`.
    require(
        boxes[:2] == scores[:2] == (images, anchors[0])
        and boxes[2] >= anchors[1] == 4
        and scores[2] - options.class_count in (0, 1),
        f"boxes {shape_text(boxes)}, scores {shape_text(scores)} and anchors "
        f"{shape_text(anchors)} do not describe images with {options.class_count} classes",
    )
    require(0 < options.overlap_threshold <= 1, "the overlap threshold must be in (0, 1]")
    count = options.max_detections * options.classes_per_detection
    return Inferred(((images, count, 4), (images, count), (images, count), (images,)), options)


def _infer_detection(call: Call) -> Inferred:
    parameters, (batch, anchors, classes) = call.parameters, call.shape()
    require(classes > 1, "the scores need a class beside the background")
    expect_shape(call, 1, "deltas", (batch, anchors, max(call.shape(1)[2], 4)))
    expect_shape(call, 2, "anchors", (anchors, 4))
    used = "detections_per_class" if parameters["per_class"] else "classes_per_detection"
    require(parameters[used] > 0, f"{used} must be at least 1, not {parameters[used]}")
    require(all(parameters[n] >= 0 for n in _THRESHOLDS), "the thresholds must not be negative")
    options = Detection(
        **{name: parameters[name] for name in (*_COUNTS[:3], "per_class", *_THRESHOLDS)},
        class_count=classes - 1,
        scales=_scales(call),
        first_label=int(parameters["labels_background"]),
    )
    # Android's own code has a row for each class of each detection, so a model may declare those.
    rows, roomy = options.max_detections, options.max_detections * options.classes_per_detection
    if not options.per_class and any((each.shape or ())[1:2] == (roomy,) for each in call.outputs):
        rows = roomy
    return Inferred(((batch, rows), (batch, rows, 4), (batch, rows), (batch,)), options)


def _selected(call: Call, candidates: int) -> tuple[Shape, ...] | None:
    """Scores, boxes and labels. Only the data tells how many, unless the model declares it."""
    declared = (each.shape[0] for each in call.outputs if each.shape)
    count = max(declared, default=UNKNOWN) if candidates else 0
    shapes = tuple((count, 4) if n == 1 else (count,) for n in range(len(call.outputs)))
    for number, (output, shape) in enumerate(zip(call.outputs, shapes, strict=True)):
        require(
            output.shape is None
            or (len(output.shape) == len(shape) and output.shape[1:] in (shape[1:], (UNKNOWN,))),
            f"output {number} must be {shape_text(shape)}, not {shape_text(output.shape)}",
        )
    return None if count == UNKNOWN else shapes


def _infer_suppression(call: Call) -> Inferred:
    parameters, (count, classes) = call.parameters, call.shape()
    require(classes > 1, "the scores need a class beside the background")
    expect_shape(call, 1, "boxes", (count, 4 * classes))
    expect_shape(call, 2, "batch indexes", (count,))
    options = Suppression(
        parameters["score_threshold"],
        parameters["limit"] if parameters["limit"] >= 0 else None,
        ("hard", "linear", "gaussian")[parameters["kernel"]],
        parameters["overlap_threshold"],
        parameters["sigma"],
        parameters["lowered_score_threshold"],
    )
    require(options.kernel != "gaussian" or options.sigma > 0, "sigma must be above 0")
    return Inferred(_selected(call, count), options)


def _infer_proposals(call: Call) -> Inferred:
    parameters, scores, deltas = call.parameters, as_nhwc(call, 0), as_nhwc(call, 1)
    require(
        deltas == (*scores[:3], 4 * scores[3]),
        f"the deltas {shape_text(call.shape(1))} do not have four channels "
        f"for each of the scores {shape_text(call.shape())}",
    )
    expect_shape(call, 2, "anchors", (scores[3], 4))
    expect_shape(call, 3, "image sizes", (scores[0], 2))
    options = Proposals(
        strides(call),
        max(parameters["candidate_limit"], 0) or None,
        max(parameters["limit"], 0) or None,
        parameters["overlap_threshold"],
        parameters["min_size"],
        parameters[CHANNELS_FIRST.name],
    )
    return Inferred(_selected(call, math.prod(scores)), options)


def _infer_non_maximum(call: Call) -> Inferred:
    parameters = call.parameters
    expect_shape(call, 0, "boxes", (*call.shape(1), 4))
    options = Overlaps(*(parameters.get(name, 0.0) for name in _OVERLAPS))
    require(not options.sigma < 0, f"sigma must be at least 0, not {options.sigma}")
    return Inferred((*[(parameters["limit"],)] * (len(call.outputs) - 1), ()), options)


def _non_maximum(version: int, parameters: tuple[str, ...], *outputs: OperandType) -> Operator:
    reals = [Parameter(name, (F32,), rank=0) for name in parameters]
    limit = Parameter("limit", (I32,), rank=0, minimum=0)
    return Operator(
        name=f"NON_MAX_SUPPRESSION_V{version}",
        lowers_to="NON_MAX_SUPPRESSION",
        signatures=((BOXES, Data("scores", rank=1), limit, *reals),),
        types=(),
        extended_types=((F32, F32, *outputs),),
        output_counts=(len(outputs),),
        infer=_infer_non_maximum,
    )


OPERATORS = (
    _non_maximum(4, _OVERLAPS[:2], I32, I32),
    _non_maximum(5, _OVERLAPS, I32, F32, I32),
    Operator(
        name="TFLITE_DETECTION_POSTPROCESS",
        signatures=(
            (
                Data("boxes", rank=3),
                Data("scores", rank=3),
                _ANCHORS,
                *(Parameter(name, minimum=1) for name in _COUNTS),
                flag("per_class"),
                *map(float_scalar, _THRESHOLDS + _SCALES),
            ),
        ),
        types=(),
        extended_types=((F32,),),
        output_counts=(4,),
        infer=_infer_tflite_detection,
    ),
    Operator(
        name="DETECTION_POSTPROCESSING",
        signatures=(
            (
                Data("scores", rank=3),
                Data("deltas", rank=3),
                _ANCHORS,
                *map(float_scalar, _SCALES),
                flag("per_class"),
                Parameter("max_detections", minimum=1),
                Parameter("classes_per_detection"),
                Parameter("detections_per_class"),
                *map(float_scalar, _THRESHOLDS),
                flag("labels_background"),
            ),
        ),
        types=tuple((*(kind,) * 5, I32) for kind in FLOATS),
        output_counts=(4,),
        infer=_infer_detection,
    ),
    Operator(
        name="BOX_WITH_NMS_LIMIT",
        signatures=(
            (
                Data("scores", rank=2),
                BOXES,
                BATCHES,
                float_scalar("score_threshold"),
                Parameter("limit"),
                Parameter("kernel", choices=(0, 1, 2)),
                *map(float_scalar, ("overlap_threshold", "sigma", "lowered_score_threshold")),
            ),
        ),
        types=tuple((*pair, I32) * 2 for pair in VALUES_AND_BOXES),
        output_counts=(4,),
        runs_alone=True,
        check_quantization=check_moved_values,
        infer=_infer_suppression,
    ),
    Operator(
        name="GENERATE_PROPOSALS",
        signatures=(
            (
                Data("scores", rank=4),
                Data("deltas", rank=4),
                _ANCHORS,
                Data("image_sizes", rank=2),
                *STRIDES,
                Parameter("candidate_limit"),
                Parameter("limit"),
                *map(float_scalar, ("overlap_threshold", "min_size")),
                CHANNELS_FIRST,
            ),
        ),
        types=(
            *((*(kind,) * 6, I32) for kind in FLOATS),
            # The specification gives the sizes one type, and Android's cases the other.
            *((q, q, QI16, sizes, q, sizes, I32) for q in QUANT8 for sizes in (QU16, QI16)),
        ),
        output_counts=(3,),
        runs_alone=True,
        check_quantization=check_moved_values,
        infer=_infer_proposals,
    ),
)
