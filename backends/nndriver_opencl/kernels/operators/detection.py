"""Box selection for one-stage detectors, as LiteRT and as the HAL define it.

LiteRT's usual form has a kernel of its own, which keeps the boxes in registers.
"""

from dataclasses import replace

import numpy as np

from nndriver.graph.ir import Node, Tensor
from nndriver.operators.attributes import Detection
from nndriver_opencl.kernels.operators.routines import Expansion
from nndriver_opencl.kernels.operators.suppression import Rule, suppressed
from nndriver_opencl.kernels.syntax import ceil_div, float_literal
from nndriver_opencl.kernels.writer import Kernel, KernelWriter

_AS_LITERT = "TFLITE_DETECTION_POSTPROCESS"
OPERATORS = (_AS_LITERT, "DETECTION_POSTPROCESSING")

_COLUMNS = (range(4), range(4, 5), range(5, 6), range(6, 7))
"""Of a detection: its corners, its class, its score, and 1. A row that is not used is all 0."""
_MOST_BOXES, _MOST_DETECTIONS = 2**15, 256


def expanded(node: Node) -> list[Node]:
    options = node.attributes_as(Detection)
    is_usual = node.op == _AS_LITERT and options.classes_per_detection == 1
    is_small = node.inputs[0].shape[1] <= _MOST_BOXES and options.max_detections <= _MOST_DETECTIONS
    return (_in_registers if is_usual and is_small and not options.per_class else _in_memory)(node)


def _classes(node: Node, scores: Tensor) -> range:
    """The columns of the scores, without the background."""
    return range(scores.shape[2])[-node.attributes_as(Detection).class_count :]


def _over_classes(build: Expansion, op: str, node: Node, scores: Tensor) -> Tensor:
    return build.reduce(op, build.take(scores, 2, _classes(node, scores)), 2)


def _in_registers(node: Node) -> list[Node]:
    (encodings, scores, anchors), options = node.inputs, node.attributes_as(Detection)
    build = Expansion(node)
    best, labels = (_over_classes(build, op, node, scores) for op in ("REDUCE_MAX", "ARGMAX"))
    shape = (scores.shape[0], options.max_detections, _COLUMNS[-1].stop)
    table = build.add("SELECT_BOXES", [encodings, best, labels, anchors], best, shape, options)
    *parts, used = (build.take(table, 2, each) for each in _COLUMNS)
    return build.finish(*parts, build.reduce("REDUCE_SUM", used, 1))


def _in_memory(node: Node) -> list[Node]:
    build, options, as_litert = (
        Expansion(node),
        node.attributes_as(Detection),
        node.op == _AS_LITERT,
    )
    (encodings, scores), anchors = node.inputs[:2][:: 1 if as_litert else -1], node.inputs[2]
    (images, count, _), rows = scores.shape, node.outputs[0].shape[1]
    boxes = build.routine(
        "DECODE_BOXES",
        images * count,
        np.float32,
        (images, count, 4),
        {"encodings": encodings, "anchors": anchors},
        scales=[*map(float_literal, options.scales)],
    )
    # Only LiteRT keeps an overlap that equals the threshold.
    rule = Rule(
        range(1),
        min(options.max_detections, count),
        f"score >= {float_literal(options.score_threshold)}",
        f"!(overlap {'>' if as_litert else '>='} {float_literal(options.overlap_threshold)})",
    )
    if options.per_class:
        rounds = min(rule.rounds, options.detections_per_class)
        rule, ranked = replace(rule, classes=_classes(node, scores), rounds=rounds), scores
        op, entries = "LIST_BY_CLASS", max(options.class_count * rounds, rows)
    else:
        op, entries, ranked = "LIST_BY_BOX", rows, _over_classes(build, "REDUCE_MAX", node, scores)
    stride = options.classes_per_detection
    table = build.routine(
        op,
        images * entries,
        np.int32,
        (images, rows, _COLUMNS[-1].stop),
        {"chosen": suppressed(build, boxes, ranked, rule), "boxes": boxes, "scores": scores},
        options=options,
        rounds=rule.rounds,
        entries=entries,
        stride=stride if as_litert else min(stride, options.class_count),
        counts_classes=not as_litert,
        columns=("corners", "real label", "score") if as_litert else ("score", "corners", "label"),
    )
    found = build.cast(build.used_rows(table), node.outputs[3].dtype)
    return build.finish(*build.columns(table, node.outputs[:3]), found)


def selection_kernel(writer: KernelWriter, node: Node) -> Kernel:
    (encodings, scores, labels, anchors), options = node.inputs, node.attributes_as(Detection)
    size, (images, count, _) = writer.hardware.reducing_group_size, encodings.shape
    return writer.finish(
        "select_boxes",
        images,
        size,
        {
            "ranks": ("long", size),
            "kept_ranks": ("long", options.max_detections),
            "kept_boxes": ("float4", options.max_detections),
        },
        images=images,
        count=count,
        held=ceil_div(count, size),
        options=options,
        encodings=encodings,
        scores=scores,
        labels=labels,
        anchors=anchors,
        scales=[float_literal(each) for each in options.scales],
        score_threshold=float_literal(options.score_threshold),
        overlap_threshold=float_literal(options.overlap_threshold),
    )
