"""Fits the operators that run alone to a plan, whose shapes are fixed and whose runs are alike.

Where the data decides an output's length, kernels write into room for the longest, and count the
rows that they use. Where a run needs chance, it gets a random number as an input.
"""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nndriver.backend.contract import KernelTime, Workload
from nndriver.graph.boxes import check_count
from nndriver.graph.ir import Graph, Node, Tensor
from nndriver.model.structure import check_size
from nndriver.model.types import Array, Shape
from nndriver_opencl.kernels.operators.proposals import most_proposals

_Inputs = Callable[[Sequence[Array]], Sequence[Array]]
_Outputs = Callable[[list[Array]], list[Array]]


class _Adapted(Workload):
    """A plan's workload, with a step before each run and one after it."""

    def __init__(self, inner: Workload, before: _Inputs, after: _Outputs) -> None:
        self.inner, self._before, self._after = inner, before, after

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._after(self.inner.run(self._before(inputs)))

    def profile(self, inputs: Sequence[Array]) -> tuple[list[Array], list[KernelTime]]:
        outputs, kernels = self.inner.profile(self._before(inputs))
        return self._after(outputs), kernels


def _boxes(node: Node, rows: int) -> list[Shape]:
    return [(rows, 4) if number == 1 else (rows,) for number in range(len(node.outputs))]


_LONGEST: dict[str, Callable[[Node], list[Shape]]] = {
    "WHERE": lambda node: [(node.inputs[0].size, len(node.inputs[0].shape))],
    "SEGMENT_SUM": lambda node: [node.inputs[0].shape],
    "BOX_WITH_NMS_LIMIT": lambda node: _boxes(node, node.inputs[0].size),
    "GENERATE_PROPOSALS": lambda n: _boxes(n, n.inputs[0].shape[0] * most_proposals(n)[1]),
}


def adapted(graph: Graph) -> tuple[Graph, Callable[[Workload], Workload]]:
    """The graph to plan, and what turns its workload into one for the given graph."""
    node = graph.nodes[0]
    if node.op == "RANDOM_MULTINOMIAL":
        entropy = Tensor(np.dtype(np.int64), (1,))
        drawing = replace(node, inputs=(*node.inputs, entropy))
        seeded = Graph((*graph.inputs, entropy), (drawing,), graph.outputs)
        return seeded, lambda inner: _Adapted(inner, _with_entropy, list)
    if node.op not in _LONGEST:
        return graph, lambda inner: inner

    pairs = zip(node.outputs, _LONGEST[node.op](node), strict=True)
    roomy = {tensor: replace(tensor, shape=shape) for tensor, shape in pairs}
    for each in roomy.values():
        check_size(each.shape, each.dtype.itemsize)
    used = Tensor(np.dtype(np.int32), ())
    counting = replace(node, outputs=(*roomy.values(), used))
    counted = Graph(graph.inputs, (counting,), (*(roomy[each] for each in graph.outputs), used))

    def trimmed(outputs: list[Array]) -> list[Array]:
        check_count(node, count := int(outputs.pop()))
        return [each[:count].copy() for each in outputs]

    return counted, lambda inner: _Adapted(inner, list, trimmed)


def _with_entropy(inputs: Sequence[Array]) -> list[Array]:
    return [*inputs, np.array([secrets.randbits(63)], np.int64)]
