"""The indexes of each row's largest elements: a thread counts those that come before its own."""

from nndriver.graph.ir import Node
from nndriver_opencl.kernels.arithmetic import sort_key
from nndriver_opencl.kernels.syntax import ceil_div
from nndriver_opencl.kernels.writer import Kernel, KernelWriter


def top_kernel(writer: KernelWriter, node: Node) -> Kernel:
    rows, size = node.inputs[0], writer.hardware.group_size
    return writer.finish(
        "top",
        ceil_div(rows.size, size),
        size,
        items=rows.size,
        depth=rows.shape[1],
        count=node.output.shape[1],
        own_key=sort_key(rows, writer.read(rows, 1, "item")),
        other_key=sort_key(rows, writer.read(rows, 1, "start + other")),
    )
