"""Softmax: the threads of a row find its largest element, then its sum, then write it."""

import math

import numpy as np

from nndriver.graph import int16_tables
from nndriver.graph.ir import Node
from nndriver.graph.quantized import softmax_steps, softmax_table
from nndriver.operators.attributes import Softmax
from nndriver_opencl.kernels.arithmetic import rounded, saturated
from nndriver_opencl.kernels.syntax import ceil_div, float_literal, power_of_two_at_most, value_type
from nndriver_opencl.kernels.writer import Kernel, KernelWriter


def softmax_kernel(writer: KernelWriter, node: Node) -> Kernel:
    source, output, attributes = node.inputs[0], node.output, node.attributes_as(Softmax)
    depth = source.shape[attributes.axis]
    rows = source.size // depth
    size = writer.hardware.reducing_group_size
    slices = power_of_two_at_most(min(depth // 2, size))
    if source.is_float:
        sum_type, larger = "float", "max_or_nan"
        power = f"exp((value - largest) * {float_literal(attributes.beta)})"
        share = rounded(output, "near_quotient(power, total)")
    elif source.dtype == np.int16:
        sum_type, larger = "long", "max"
        table = writer.constant(
            node, "table", lambda: int16_tables.softmax_powers(source, attributes.beta)
        )
        power = writer.read(table, 1, "largest - value")
        reciprocals = writer.constant(node, "reciprocals", int16_tables.softmax_reciprocals)
        body = writer.render("int16_share", reciprocals=reciprocals)
        function = writer.function("share", "int", "long power, long total", body)
        share = f"{function}(TENSORS, power, total)"
    else:
        sum_type, larger = "long", "max"
        table = writer.constant(node, "table", lambda: softmax_table(source, attributes.beta))
        power = writer.read(table, 1, "largest - value")
        quotient = f"(power * {softmax_steps(output)}L + total * 128) / (total * 256)"
        share = saturated(output, f"(int)({quotient})")
    return writer.finish(
        "softmax",
        ceil_div(rows, size // slices),
        size,
        {"maxima": (value_type(source), size), "sums": (sum_type, size)},
        source=source,
        rows=rows,
        depth=depth,
        stride=math.prod(source.shape[attributes.axis + 1 :]),
        slices=slices,
        value_type=value_type(source),
        result_type=value_type(output),
        sum_type=sum_type,
        larger=larger,
        power=power,
        share=share,
    )
