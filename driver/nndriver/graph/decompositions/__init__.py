"""Operators that are made of others. Most are always taken apart, and some only if refused."""

import numpy as np

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.decompositions import (
    arithmetic,
    generators,
    hybrid,
    integer_sequences,
    movement,
    products,
    quantized_recurrent,
    recurrent,
    stablehlo,
    transformer,
    volumes,
    weight_only,
)
from nndriver.graph.decompositions.registry import DECOMPOSITIONS, FALLBACKS, Decomposition
from nndriver.graph.ir import Node, Tensor

__all__ = [
    "arithmetic",
    "decompose",
    "fallback",
    "generators",
    "has_fallback",
    "hybrid",
    "integer_sequences",
    "movement",
    "products",
    "quantized_recurrent",
    "recurrent",
    "stablehlo",
    "transformer",
    "volumes",
    "weight_only",
]

_ANY_TENSOR = Tensor(np.dtype(np.float32), ())


def decompose(node: Node) -> list[Node]:
    """The node itself, or nodes that compute its outputs."""
    found = next((each for each in DECOMPOSITIONS.get(node.op, ()) if each.applies(node)), None)
    return [node] if found is None else _expanded(node, found, for_query=False)


def has_fallback(node: Node) -> bool:
    return node.op in FALLBACKS


def fallback(node: Node, for_query: bool = False) -> list[Node]:
    """What a backend is offered after it has refused the node. A query widens no weights."""
    return _expanded(node, FALLBACKS[node.op], for_query)


def _expanded(node: Node, found: Decomposition, for_query: bool) -> list[Node]:
    if node.late:
        operands = (_ANY_TENSOR,) * 3, (_ANY_TENSOR,)
        return [
            Node(op, *operands, None, node.origin, late=True) for op in ("RESHAPE", *found.into)
        ]
    if not any(output.size for output in node.outputs):
        return []
    builder = NodeBuilder(node.origin, for_query)
    results = found.expand(builder, node)
    for value, output in zip(
        [results] if isinstance(results, Tensor) else results, node.outputs, strict=True
    ):
        builder.deliver(value, output)
    nodes = [part for each in builder.nodes for part in decompose(each)]
    assert {each.op for each in nodes} <= {"RESHAPE", *found.into}, node.op
    return nodes
