"""LiteRT's box selection. Reductions find each box's class, and a work group for each image
suppresses overlaps.
"""

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import Node
from nndriver.operators.attributes import Detection
from nndriver_opencl.kernels.syntax import ceil_div, float_literal
from nndriver_opencl.kernels.writer import Kernel, KernelWriter

OPERATOR = "TFLITE_DETECTION_POSTPROCESS"

_COLUMNS = (range(4), range(4, 5), range(5, 6), range(6, 7))
"""Of a detection: its corners, its class, its score, and 1. A row that is not used is all 0."""
_MOST_BOXES, _MOST_DETECTIONS = 2**15, 256


def refusal(node: Node) -> str | None:
    if node.late:
        return "it selects boxes only where their number is known at prepare time"
    options = node.attributes_as(Detection)
    if options.per_class or options.classes_per_detection != 1:
        return "it selects boxes only by their best class"
    if not 0 < node.inputs[0].shape[1] <= _MOST_BOXES or options.max_detections > _MOST_DETECTIONS:
        return f"it selects at most {_MOST_DETECTIONS} among 1 to {_MOST_BOXES} boxes"
    return None


def expanded(node: Node) -> list[Node]:
    """As nodes that have one output each."""
    (encodings, scores, anchors), options = node.inputs, node.attributes_as(Detection)
    build, (images, _, columns) = NodeBuilder(node.origin), scores.shape
    classes = range(columns - options.class_count, columns)  # Without the background.
    best, labels = (
        build.reduce(op, build.take(scores, 2, classes), 2) for op in ("REDUCE_MAX", "ARGMAX")
    )
    shape = (images, options.max_detections, _COLUMNS[-1].stop)
    table = build.add("SELECT_BOXES", [encodings, best, labels, anchors], best, shape, options)
    *parts, used = (build.take(table, 2, each) for each in _COLUMNS)
    for part, output in zip(
        (*parts, build.reduce("REDUCE_SUM", used, 1)), node.outputs, strict=True
    ):
        build.deliver(part, output)
    return build.nodes


def selection_kernel(writer: KernelWriter, node: Node) -> Kernel:
    (encodings, scores, labels, anchors), options = node.inputs, node.attributes_as(Detection)
    size, (images, count, _) = writer.hardware.reducing_group_size, encodings.shape
    return writer.finish(
        "select_boxes",
        images,
        size,
        {"ranks": ("long", size), "chosen": ("float", node.output.shape[2])},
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
