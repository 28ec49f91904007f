"""What patterns ask of the nodes before their last one."""

import math
from collections.abc import Callable, Iterator

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import Graph, Node, Tensor


class Dataflow:
    """Who writes and who reads each tensor. Reshapes are looked through, as they move nothing."""

    def __init__(self, graph: Graph) -> None:
        self.producers: dict[Tensor, Node] = {}
        self._readers, self._outputs = graph.consumers(), set(graph.outputs)

    def source(self, tensor: Tensor) -> Tensor:
        while (node := self.producers.get(tensor)) and node.op == "RESHAPE":
            tensor = node.inputs[0]
        return tensor

    def made_by(self, tensor: Tensor, *ops: str) -> Node | None:
        node = self.producers.get(self.source(tensor))
        return node if node and node.op in ops else None

    def operands(self, tensor: Tensor, op: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Both orders of the inputs of the ADD or MUL that makes the tensor."""
        if node := self.made_by(tensor, op):
            yield from both_orders(node)

    def is_private(self, tensor: Tensor) -> bool:
        """Whether it has one reader, as has each tensor that it is a reshape of."""
        while len(self._readers[tensor]) <= 1 and tensor not in self._outputs:
            node = self.producers.get(tensor)
            if node is None or node.op != "RESHAPE":
                return True
            tensor = node.inputs[0]
        return False


Pattern = Callable[[NodeBuilder, Node, Dataflow], Tensor | None]
"""Builds nodes, the last of which makes the given node's result. None where there is no match."""


def both_orders(node: Node) -> tuple[tuple[Tensor, Tensor], ...]:
    first, second = node.inputs
    return (first, second), (second, first)


def number(tensor: Tensor) -> float | None:
    """The value of a finite constant with one element."""
    if tensor.data is None or tensor.size != 1:
        return None
    return value if math.isfinite(value := float(tensor.data.item())) else None


def scaling(node: Node) -> tuple[Tensor, float] | None:
    """The tensor and the factor, for a node that multiplies or divides by a positive number."""
    if node.op not in ("MUL", "DIV"):
        return None
    for data, other in both_orders(node)[: 2 if node.op == "MUL" else 1]:
        if (factor := number(other) or 0) > 0:
            return data, factor if node.op == "MUL" else 1 / factor
    return None
