"""Reductions, softmax and box selection, as LiteRT operators."""

import math
from dataclasses import replace

import numpy as np
from flatbuffers import flexbuffers

from nndriver.formats.tflite import schema
from nndriver.graph.builder import constant
from nndriver.graph.ir import Node, Tensor
from nndriver.operators.attributes import Detection, Reduce, Softmax
from nndriver_litert.exporter import REAL, Exporter, Translator, Unsupported, ints


def _reduce(out: Exporter, node: Node) -> Tensor:
    data, axes, output = node.inputs[0], node.attributes_as(Reduce).axes, node.output
    sums = node.op in ("MEAN", "REDUCE_SUM")
    if not axes:
        return out.converted(data, output) if sums else data
    data = out.real(data) if sums else data
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(data.shape))
    name = "SUM" if node.op == "REDUCE_SUM" else node.op
    result = out.op(name, [data, ints(axes)], data, shape, "Reducer", keepDims=True)
    return out.converted(result, output) if sums else result


def _position(out: Exporter, node: Node) -> Tensor:
    data, (axis,) = node.inputs[0], node.attributes_as(Reduce).axes
    if data.dtype.kind in "iu" and data.dtype.itemsize == 2:
        data = out.op("CAST", [data], constant(0, np.int32), data.shape)
    name, table = ("ARG_MAX", "ArgMax") if node.op == "ARGMAX" else ("ARG_MIN", "ArgMin")
    if data.dtype == np.int64:  # LiteRT finds no position in these, but it finds the extreme.
        outer, depth = math.prod(data.shape[:axis]), data.shape[axis]
        data, axis = out.reshape(data, (outer, depth, node.output.size // outer)), 1
        fold, kept = name.replace("ARG", "REDUCE"), (outer, 1, data.shape[2])
        extreme = out.op(fold, [data, ints([1])], data, kept, "Reducer", keepDims=True)
        data = out.op("EQUAL", [data, extreme], constant(False, bool), data.shape)
        name, table = "ARG_MAX", "ArgMax"
    kind = getattr(schema.TensorType, node.output.dtype.name.upper())
    shape = data.shape[:axis] + data.shape[axis + 1 :]
    return out.op(name, [data, ints([axis])], node.output, shape, table, outputType=kind)


def _top_indexes(out: Exporter, node: Node) -> Tensor:
    rows, shape = node.inputs[0], node.output.shape
    likes = [replace(rows, shape=shape), node.output]
    return out.op_with_outputs("TOPK_V2", [rows, ints(shape[1])], likes)[1]


def _detect(out: Exporter, node: Node) -> list[Tensor]:
    if node.inputs[0].shape[0] > 1:
        raise Unsupported("LiteRT selects the boxes of one image at a time")
    detection = node.attributes_as(Detection)
    options = {
        "max_detections": detection.max_detections,
        "max_classes_per_detection": detection.classes_per_detection,
        "detections_per_class": detection.detections_per_class,
        "num_classes": detection.class_count,
        "use_regular_nms": detection.per_class,
        "nms_score_threshold": detection.score_threshold,
        "nms_iou_threshold": detection.overlap_threshold,
        **{f"{axis}_scale": scale for axis, scale in zip("yxhw", detection.scales, strict=True)},
    }
    name = "custom:TFLite_Detection_PostProcess"
    *found, count = out.op_with_outputs(
        name, node.inputs, node.outputs, bytes(flexbuffers.Dumps(options))
    )
    # LiteRT leaves the slots that it does not fill as they were, perhaps from another client's run.
    stride = 1 if detection.per_class else detection.classes_per_detection
    number, rank = np.divmod(np.arange(found[0].shape[1]), stride)
    needed = np.where(rank < detection.class_count, number + 1, 2**24)
    zero, results = constant([0], np.float32), []
    for each in found:
        least = constant(needed.reshape(1, -1, *[1] * (len(each.shape) - 2)), np.float32)
        is_filled = out.op("LESS_EQUAL", [least, count], constant(True, bool), least.shape)
        results.append(out.op("SELECT_V2", [is_filled, each, zero], each))
    return [*results, count]


def _softmax(out: Exporter, node: Node) -> Tensor:
    data, options, output = node.inputs[0], node.attributes_as(Softmax), node.output
    outer, depth = math.prod(data.shape[: options.axis]), data.shape[options.axis]
    inner = data.size // outer // depth
    data = out.reshape(data if data.dtype == np.int16 else out.real(data), (outer, depth, inner))
    rows = out.transpose(data, (0, 2, 1)) if inner > 1 else out.reshape(data, (outer, depth))
    result = out.op(
        "SOFTMAX",
        [rows],
        REAL if rows.is_float else output,
        rows.shape,
        "Softmax",
        beta=options.beta,
    )
    return out.converted(out.transpose(result, (0, 2, 1)) if inner > 1 else result, output)


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(
        (
            "MEAN",
            "REDUCE_SUM",
            "REDUCE_PROD",
            "REDUCE_MAX",
            "REDUCE_MIN",
            "REDUCE_ANY",
            "REDUCE_ALL",
        ),
        _reduce,
    ),
    **dict.fromkeys(("ARGMAX", "ARGMIN"), _position),
    "TOP_INDEXES": _top_indexes,
    "SOFTMAX": _softmax,
    "TFLITE_DETECTION_POSTPROCESS": _detect,
}
