"""How much a kernel has to do, known before it is written."""

import math

from nndriver.graph.ir import Node, Tensor
from nndriver.operators.attributes import Window
from nndriver_opencl.kernels.operators import attention, narrow
from nndriver_opencl.kernels.operators.convolution import PRODUCTS, depth_of
from nndriver_opencl.kernels.operators.matrix_vector import is_matrix_vector
from nndriver_opencl.kernels.operators.norm import NORMS
from nndriver_opencl.kernels.operators.reduction import term_count
from nndriver_opencl.kernels.registry import ELEMENTWISE, stands_alone
from nndriver_opencl.kernels.writer import Group, Target
from nndriver_opencl.targets.hardware import SHORT_ARITHMETIC, SHORT_BYTES

_TENSOR_CORE_GAIN = 4


def _arithmetic(node: Node) -> int:
    if node.op == attention.OPERATOR:
        return attention.shape_of(node).arithmetic
    if node.op in PRODUCTS:
        each = 2 * depth_of(node)
    elif node.op == "DEPTHWISE_CONV_2D":
        each = 2 * math.prod(node.attributes_as(Window).size)
    else:
        each = term_count(node) or (node.op in ELEMENTWISE or node.op in ("SOFTMAX", *NORMS))
    return each * node.output.size


def arithmetic(group: Group) -> int:
    return sum(map(_arithmetic, group.nodes))


def outside_tensors(group: Group) -> list[Tensor]:
    """What the group reads from memory."""
    inside = {node.output for node in group.nodes}
    return list(dict.fromkeys(t for node in group.nodes for t in node.inputs if t not in inside))


def bytes_moved(group: Group, target: Target) -> int:
    sizes = {t: target.as_stored(t).nbytes for t in (*outside_tensors(group), group.output)}
    for node in group.nodes:
        if node.output in target.patched:
            sizes[node.inputs[0]], sizes[node.output] = 0, node.inputs[1].nbytes
        elif node.op in ("GATHER", narrow.GATHER):
            for table in sizes.keys() & (
                node.inputs[:1] if node.op == "GATHER" else node.inputs[1:]
            ):
                sizes[table] = min(sizes[table], node.output.nbytes)
    return sum(sizes.values())


def is_short(group: Group, target: Target) -> bool:
    """Whether it is quicker as a step of a persistent kernel."""
    if group.anchor is not None and stands_alone(group.anchor):
        return False
    if group.anchor is not None and is_matrix_vector(group.anchor):
        return True  # However long, it has enough loads in flight in one group.
    hardware = target.hardware
    is_narrow = target.half or group.output.dtype.itemsize < 4
    is_narrow |= any(narrow.splits_its_input(node, target) for node in group.nodes)
    # Attention's powers take as long as its products, and it needs more registers than a step has.
    is_narrow &= all(node.op != attention.OPERATOR for node in group.nodes)
    gain = _TENSOR_CORE_GAIN if is_narrow and hardware.has_tensor_cores else 1
    units = arithmetic(group) / gain / SHORT_ARITHMETIC
    return units + bytes_moved(group, target) / SHORT_BYTES < hardware.compute_units
