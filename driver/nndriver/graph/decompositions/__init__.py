"""Operators that are made of others, and that no backend therefore sees."""

import numpy as np

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.decompositions import (
    arithmetic,
    hybrid,
    movement,
    products,
    quantized_recurrent,
    recurrent,
)
from nndriver.graph.decompositions.registry import DECOMPOSITIONS
from nndriver.graph.ir import Node, Tensor

__all__ = [
    "arithmetic",
    "decompose",
    "hybrid",
    "movement",
    "products",
    "quantized_recurrent",
    "recurrent",
]

_ANY_TENSOR = Tensor(np.dtype(np.float32), ())


def decompose(node: Node) -> list[Node]:
    """The node itself, or nodes that compute its outputs."""
    found = next((each for each in DECOMPOSITIONS.get(node.op, ()) if each.applies(node)), None)
    if found is None:
        return [node]
    if node.late:
        operands = (_ANY_TENSOR,) * 3, (_ANY_TENSOR,)
        return [
            Node(op, *operands, None, node.origin, late=True) for op in ("RESHAPE", *found.into)
        ]
    if not any(output.size for output in node.outputs):
        return []
    builder = NodeBuilder(node.origin)
    results = found.expand(builder, node)
    for value, output in zip(
        [results] if isinstance(results, Tensor) else results, node.outputs, strict=True
    ):
        builder.deliver(value, output)
    nodes = [part for each in builder.nodes for part in decompose(each)]
    assert {each.op for each in nodes} <= {"RESHAPE", *found.into}, node.op
    return nodes
