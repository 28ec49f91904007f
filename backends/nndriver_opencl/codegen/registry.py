"""Which function writes each operator."""

from collections.abc import Callable

from nndriver.graph.ir import Node
from nndriver_opencl.codegen import (
    convolution,
    depthwise,
    detection,
    elementwise,
    fixed_point,
    movement,
    reduction,
    regions,
    resize,
)
from nndriver_opencl.codegen.softmax import softmax_kernel
from nndriver_opencl.codegen.top import top_kernel
from nndriver_opencl.codegen.writer import Emitter, Kernel, KernelWriter

ELEMENTWISE = elementwise.EXPRESSIONS.keys() | fixed_point.EMITTERS.keys()

EMITTERS: dict[str, Emitter] = {
    **dict.fromkeys(elementwise.EXPRESSIONS, elementwise.emit),
    **fixed_point.EMITTERS,
    **movement.EMITTERS,
    **regions.EMITTERS,
    **dict.fromkeys(reduction.REDUCTIONS, reduction.emit),
    "DEPTHWISE_CONV_2D": depthwise.emit,
    "RESIZE_BILINEAR": resize.emit,
}

ANCHORS: dict[str, Callable[[KernelWriter, Node], Kernel]] = {
    **dict.fromkeys(reduction.REDUCTIONS, reduction.reduction_kernel),
    **dict.fromkeys(convolution.PRODUCTS, convolution.convolution_kernel),
    "TOP_INDEXES": top_kernel,
    "DEPTHWISE_CONV_2D": depthwise.depthwise_kernel,
    "SOFTMAX": softmax_kernel,
    "SELECT_BOXES": detection.selection_kernel,
}

_LONGEST_INLINE_REDUCTION = 16


def missing_kernel(node: Node) -> str | None:
    """Why there is none for the node, or None."""
    if node.op == detection.OPERATOR:
        return detection.refusal(node)
    known = node.op in EMITTERS or node.op in ANCHORS
    return None if known else f"there is no OpenCL kernel for {node.op}"


def is_anchor(node: Node) -> bool:
    """Whether the node decides how a kernel's work is divided."""
    if node.op in reduction.REDUCTIONS:
        return reduction.term_count(node) > _LONGEST_INLINE_REDUCTION
    return node.op in ANCHORS
