"""Estimates of the memory that a graph needs, from its shapes alone."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from nndriver.graph.ir import Graph, Node, Tensor

_Value = TypeVar("_Value", bound=Hashable)


def total_bytes(tensors: Iterable[Tensor]) -> int:
    """The size of the tensors, leaving out those whose shape only a run can tell."""
    return sum(max(tensor.nbytes, 0) for tensor in tensors)


def constant_bytes(graph: Graph) -> int:
    return total_bytes({t for node in graph.nodes for t in node.inputs if t.data is not None})


def working_bytes(graph: Graph, scratch: Callable[[Node], int] = lambda node: 0) -> int:
    """The most that a run holds at once, if it frees each tensor after its last reader."""
    steps = [(node.inputs, node.outputs, scratch(node)) for node in graph.nodes]
    return peak_bytes(steps, graph.outputs, lambda tensor: max(tensor.nbytes, 0))


def peak_bytes(
    steps: Sequence[tuple[Sequence[_Value], Sequence[_Value], int]],
    kept: Iterable[_Value],
    size: Callable[[_Value], int],
) -> int:
    """The peak size of the values that steps write. A step is (reads, writes, scratch bytes)."""
    needed = set(kept)
    written = {value for _, outputs, _ in steps for value in outputs}
    peak = alive = sum(map(size, needed & written))
    for inputs, outputs, scratch in reversed(steps):
        for value in (*inputs, *outputs):
            if value in written and value not in needed:
                needed.add(value)
                alive += size(value)
        peak = max(peak, alive + scratch)
        alive -= sum(map(size, outputs))
    return peak
