"""Decides which kernels may write a variable's new value straight over its old one.

Kernels always read a variable where it lies. A new value that cannot safely be written there goes
to the arena, and is copied to the variable once the run has succeeded.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from nndriver.graph.ir import Graph, Tensor, Variable
from nndriver_opencl.kernels.operators import update
from nndriver_opencl.kernels.registry import ELEMENTWISE
from nndriver_opencl.kernels.writer import Group, Kernel


def patches_in_place(
    graph: Graph, groups: Sequence[Group], owners: Mapping[Tensor, Tensor]
) -> dict[Tensor, Variable]:
    """The results of the updates that need write only what changes, each with its variable.

    Only its preview may also read the old value, so a run that is redone after a stall computes
    the same, whether or not the patch was written.
    """

    def owner(tensor: Tensor) -> Tensor:
        return owners.get(tensor, tensor)

    uses = Counter(map(owner, graph.outputs))
    by_result = {owner(each.new): each for each in graph.variables if each.new is not None}
    reads = Counter(
        owner(tensor)
        for group in groups
        for node in group.nodes
        for tensor in node.inputs[node.attributes is update.PREVIEW :]
    )
    return {
        node.output: variable
        for group in groups
        if (node := group.anchor)
        and node.op in update.PATCHES
        and (variable := by_result.get(node.output))
        and owner(node.inputs[0]) is variable.old
        and reads[variable.old] == uses[node.output] == 1
    }


def updates_in_place(
    graph: Graph, kernels: Sequence[Kernel], owners: Mapping[Tensor, Tensor]
) -> tuple[list[Kernel], dict[Kernel, Variable]]:
    """The kernels in a new order, and those that can write their variable, if launched alone.

    Such a kernel does nothing once the run has a fault or a stall. So no later kernel may fault,
    stall or read the old value. One whose result nothing reads moves to the end, where none does.
    """

    def owner(tensor: Tensor) -> Tensor:
        return owners.get(tensor, tensor)

    reads = {k: {owner(each) for each in k.arguments if each is not k.output} for k in kernels}
    returned = Counter(map(owner, graph.outputs))
    by_result = {owner(each.new): each for each in graph.variables if each.new is not None}
    writers = {
        kernel: variable
        for kernel in kernels
        if (variable := by_result.get(kernel.output))
        and returned[kernel.output] == 1
        and not kernel.faults
        and kernel.output not in kernel.target.patched
        and _reads_only_what_it_writes(
            kernel.group, {each for each in kernel.arguments if owner(each) is variable.old}
        )
    }
    read_by_any = set().union(*reads.values())

    in_place: dict[Kernel, Variable] = {}
    read_later: set[Tensor] = set()
    moved: list[Kernel] = []
    for kernel in reversed(writers):
        if kernel.output not in read_by_any and writers[kernel].old not in read_later:
            in_place[kernel] = writers[kernel]
            read_later |= reads[kernel]
            moved.insert(0, kernel)
    others = [kernel for kernel in kernels if kernel not in in_place]
    for kernel in reversed(others):
        if kernel.faults or kernel.target.hardware.persistent:
            break
        if kernel in writers and writers[kernel].old not in read_later:
            in_place[kernel] = writers[kernel]
        read_later |= reads[kernel]
    return others + moved, in_place


def _reads_only_what_it_writes(group: Group, old: set[Tensor]) -> bool:
    """Whether each thread reads just those elements of `old` that it then overwrites."""
    pending = list(old)
    while pending:
        tensor = pending.pop()
        for node in (each for each in group.nodes if tensor in each.inputs):
            keeps_index = node.op in ELEMENTWISE or node.op == "RESHAPE"
            if group.anchor is not None or not keeps_index or node.output.size != tensor.size:
                return False
            pending.append(node.output)
    return True
