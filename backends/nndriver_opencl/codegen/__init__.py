"""Writes OpenCL C for a group of fused nodes. It is a pure function of shapes and types."""

from collections.abc import Callable

from nndriver.graph.ir import Node
from nndriver_opencl.codegen import convolution, depthwise, elementwise, movement, reduction, resize
from nndriver_opencl.codegen.softmax import softmax_kernel
from nndriver_opencl.codegen.syntax import ceil_div, widest
from nndriver_opencl.codegen.top import top_kernel
from nndriver_opencl.codegen.writer import Emitter, Group, Kernel, KernelWriter
from nndriver_opencl.hardware import Hardware

ELEMENTWISE = elementwise.EXPRESSIONS.keys()

_EMITTERS: dict[str, Emitter] = {
    **dict.fromkeys(ELEMENTWISE, elementwise.emit),
    **movement.EMITTERS,
    **dict.fromkeys(reduction.REDUCTIONS, reduction.emit),
    "DEPTHWISE_CONV_2D": depthwise.emit,
    "RESIZE_BILINEAR": resize.emit,
}

_ANCHORS: dict[str, Callable[[KernelWriter, Node], Kernel]] = {
    **dict.fromkeys(reduction.REDUCTIONS, reduction.reduction_kernel),
    **dict.fromkeys(convolution.PRODUCTS, convolution.convolution_kernel),
    "TOP_INDEXES": top_kernel,
    "DEPTHWISE_CONV_2D": depthwise.depthwise_kernel,
    "SOFTMAX": softmax_kernel,
}

_LONGEST_INLINE_REDUCTION = 16


def has_kernel(node: Node) -> bool:
    return node.op in _EMITTERS or node.op in _ANCHORS


def is_anchor(node: Node) -> bool:
    """Whether the node decides how a kernel's work is divided."""
    if node.op in reduction.REDUCTIONS:
        return reduction.term_count(node) > _LONGEST_INLINE_REDUCTION
    return node.op in _ANCHORS


def writer_for(group: Group, hardware: Hardware) -> KernelWriter:
    return KernelWriter(group, hardware, _EMITTERS)


def write_kernel(group: Group, hardware: Hardware) -> Kernel:
    writer = writer_for(group, hardware)
    if group.anchor is not None:
        return _ANCHORS[group.anchor.op](writer, group.anchor)
    width = widest(group.output.size)
    items = group.output.size // width
    size = hardware.group_size
    return writer.finish("map", ceil_div(items, size), size, items=items, width=width)
