"""Writes OpenCL C for a group of fused nodes. It is a pure function of shapes and types."""

from nndriver_opencl.codegen.registry import ANCHORS, EMITTERS
from nndriver_opencl.codegen.syntax import widest
from nndriver_opencl.codegen.writer import Group, Kernel, KernelWriter, Target


def write_kernel(group: Group, target: Target) -> Kernel:
    writer = KernelWriter(group, target, EMITTERS)
    if group.anchor is not None:
        return ANCHORS[group.anchor.op](writer, group.anchor)
    width = widest(group.output.size)
    return writer.finish_items("map", group.output.size // width, width=width)
