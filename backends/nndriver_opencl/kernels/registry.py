"""Which function writes each operator."""

from collections.abc import Callable
from dataclasses import replace

from nndriver.graph.decompositions.integer_sequences import STEPS
from nndriver.graph.ir import Node
from nndriver.operators.scattering import UNSORTED_SEGMENTS
from nndriver_opencl.kernels.operators import (
    attention,
    convolution,
    depthwise,
    detection,
    elementwise,
    fixed_point,
    fourier,
    lstm,
    movement,
    narrow,
    proposals,
    randomized,
    reduction,
    regions,
    resize,
    scalars,
    scattering,
    suppression,
    update,
)
from nndriver_opencl.kernels.operators.matrix_vector import is_matrix_vector, matrix_vector_kernel
from nndriver_opencl.kernels.operators.norm import NORMS, norm_kernel
from nndriver_opencl.kernels.operators.routines import Routine, routine_kernel
from nndriver_opencl.kernels.operators.softmax import softmax_kernel
from nndriver_opencl.kernels.operators.top import top_kernel
from nndriver_opencl.kernels.syntax import widest
from nndriver_opencl.kernels.writer import Emitter, Group, Kernel, KernelWriter, Target

ELEMENTWISE = elementwise.EXPRESSIONS.keys() | fixed_point.EMITTERS.keys() | scalars.EMITTERS.keys()

EMITTERS: dict[str, Emitter] = {
    **dict.fromkeys(elementwise.EXPRESSIONS, elementwise.emit),
    **fixed_point.EMITTERS,
    **movement.EMITTERS,
    **regions.EMITTERS,
    **scalars.EMITTERS,
    **update.EMITTERS,
    **dict.fromkeys(reduction.REDUCTIONS, reduction.emit),
    "DEPTHWISE_CONV_2D": depthwise.emit,
    "RESIZE_BILINEAR": resize.emit,
    narrow.GATHER: narrow.emit_gather,
    attention.MERGE: attention.emit_merge,
}

ANCHORS: dict[str, Callable[[KernelWriter, Node], Kernel]] = {
    **dict.fromkeys(reduction.REDUCTIONS, reduction.reduction_kernel),
    **dict.fromkeys(convolution.PRODUCTS, convolution.convolution_kernel),
    "TOP_INDEXES": top_kernel,
    "DEPTHWISE_CONV_2D": depthwise.depthwise_kernel,
    "SOFTMAX": softmax_kernel,
    "SELECT_BOXES": detection.selection_kernel,
    **dict.fromkeys(NORMS, norm_kernel),
    attention.OPERATOR: attention.attention_kernel,
    update.SLICE_PATCH: update.slice_kernel,
    update.MASKED_PATCH: update.masked_kernel,
    fourier.OPERATOR: fourier.fourier_kernel,
    suppression.OPERATOR: suppression.suppression_kernel,
    STEPS: lstm.steps_kernel,
}

EXPANSIONS: dict[str, Callable[[Node], list[Node]]] = {
    **dict.fromkeys(detection.OPERATORS, detection.expanded),
    **dict.fromkeys(("SCATTER_ND", "SEGMENT_SUM", *UNSORTED_SEGMENTS), scattering.scatter),
    "WHERE": scattering.where,
    "NON_MAX_SUPPRESSION": suppression.non_maximum,
    "BOX_WITH_NMS_LIMIT": proposals.limit_boxes,
    "GENERATE_PROPOSALS": proposals.propose,
    "HEATMAP_MAX_KEYPOINT": proposals.keypoints,
    "LSH_PROJECTION": randomized.project,
    "RANDOM_MULTINOMIAL": randomized.multinomial,
}
"""For operators that take several kernels: the nodes that stand for one."""

_REFUSALS = {
    attention.OPERATOR: attention.refusal,
    narrow.PRODUCT: narrow.refusal,
    narrow.GATHER: narrow.refusal,
}


def missing_kernel(node: Node) -> str | None:
    """Why there is none for the node, or None."""
    if node.op in _REFUSALS and not node.late:
        return _REFUSALS[node.op](node)
    known = any(node.op in table for table in (EMITTERS, ANCHORS, EXPANSIONS, [fourier.WHOLE]))
    return None if known else f"there is no OpenCL kernel for {node.op}"


def stands_alone(node: Node) -> bool:
    """Whether it needs a launch of its own, with its inputs and its output in memory."""
    return isinstance(node.attributes, Routine) or node.op in (suppression.OPERATOR, STEPS)


def is_anchor(node: Node) -> bool:
    """Whether the node decides how a kernel's work is divided."""
    if node.op in reduction.REDUCTIONS:
        return reduction.term_count(node) > reduction.LONGEST_INLINE
    return stands_alone(node) or (node.op in ANCHORS and node.attributes is not update.PREVIEW)


def write_kernel(group: Group, target: Target) -> Kernel:
    if group.anchor and group.anchor.op in update.PATCHES and group.output not in target.patched:
        group = replace(group, anchor=None)  # It must write a whole copy.
    writer = KernelWriter(group, target, EMITTERS)
    if group.anchor is not None and is_matrix_vector(group.anchor):
        return matrix_vector_kernel(writer, group.anchor)
    if group.anchor is not None and isinstance(group.anchor.attributes, Routine):
        return routine_kernel(writer, group.anchor)
    if group.anchor is not None:
        return ANCHORS[group.anchor.op](writer, group.anchor)
    width = widest(group.output.size)
    return writer.finish_items("map", group.output.size // width, width=width)
