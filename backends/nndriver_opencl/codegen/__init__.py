"""Writes OpenCL C for a group of fused nodes. It is a pure function of shapes and types."""

from nndriver_opencl.codegen.registry import ANCHORS, EMITTERS
from nndriver_opencl.codegen.syntax import ceil_div, widest
from nndriver_opencl.codegen.writer import Group, Kernel, KernelWriter
from nndriver_opencl.hardware import Hardware


def writer_for(group: Group, hardware: Hardware) -> KernelWriter:
    return KernelWriter(group, hardware, EMITTERS)


def write_kernel(group: Group, hardware: Hardware) -> Kernel:
    writer = writer_for(group, hardware)
    if group.anchor is not None:
        return ANCHORS[group.anchor.op](writer, group.anchor)
    width = widest(group.output.size)
    items = group.output.size // width
    size = hardware.group_size
    return writer.finish("map", ceil_div(items, size), size, items=items, width=width)
