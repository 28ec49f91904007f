"""RMS and layer norms: the threads of a row find its mean and variance, and then write it."""

from nndriver.graph.ir import OMITTED, Node
from nndriver.operators.attributes import Norm
from nndriver_opencl.kernels.syntax import ceil_div, float_literal, power_of_two_at_most, widest
from nndriver_opencl.kernels.writer import Kernel, KernelWriter

NORMS = ("RMS_NORM", "LAYER_NORM")


def norm_kernel(writer: KernelWriter, node: Node) -> Kernel:
    hardware, (source, gain, bias) = writer.hardware, (*node.inputs, OMITTED)[:3]
    size, depth = hardware.reducing_group_size, source.shape[-1]
    rows, width = source.size // depth, widest(depth)
    groups = hardware.resident_groups if hardware.persistent else 4 * hardware.compute_units
    wanted = max(groups * size // rows, hardware.simd_width, depth // 1024)
    slices = power_of_two_at_most(min(wanted, 2 * depth // width - 1, size))
    rows_per_group = min(size // slices, ceil_div(rows, groups))
    return writer.finish(
        "norm",
        ceil_div(rows, rows_per_group),
        size,
        {"sums": ("float", size), "squares": ("float", size)},
        source=source,
        gain=None if gain is OMITTED else gain,
        bias=None if bias is OMITTED else bias,
        centres=node.op == "LAYER_NORM",
        epsilon=float_literal(node.attributes_as(Norm).epsilon),
        rows=rows,
        rows_per_group=rows_per_group,
        depth=depth,
        width=width,
        slices=slices,
    )
