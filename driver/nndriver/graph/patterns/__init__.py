"""Finds norms and attention where a model spells them out, for a backend that takes them whole.

Unlike the passes, these change how results are rounded. Transposes that cancel go too.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import Graph, Node
from nndriver.graph.passes import simplify
from nndriver.graph.patterns import attention, norms, transposes
from nndriver.graph.patterns.matching import Dataflow, Pattern

_PATTERNS: dict[str, tuple[Pattern, ...]] = {
    "MUL": (norms.scaled_rows, norms.gain_after),
    "DIV": (norms.scaled_rows,),
    "ADD": (norms.scaled_and_shifted_rows, norms.bias_after),
    "MATMUL": (attention.weighted_values,),
    "FULLY_CONNECTED": (attention.weighted_values,),
    "TRANSPOSE": (transposes.undone,),
}
"""By the op of a pattern's last node."""
_ANCHORS = {"MEAN", "REDUCE_SUM", "SOFTMAX", "TRANSPOSE"}


def fuse_patterns(graph: Graph, accepts: Callable[[Node], bool]) -> Graph:
    """Given a simplified graph, it gives one."""
    if _ANCHORS.isdisjoint(node.op for node in graph.nodes):
        return graph
    flow, nodes = Dataflow(graph), []
    for node in graph.nodes:
        replacement = _replacement(node, flow, accepts) or [node]
        flow.producers.update((output, each) for each in replacement for output in each.outputs)
        nodes += replacement
    return graph if tuple(nodes) == graph.nodes else simplify(replace(graph, nodes=tuple(nodes)))


def _replacement(node: Node, flow: Dataflow, accepts: Callable[[Node], bool]) -> list[Node] | None:
    for pattern in _PATTERNS.get(node.op, ()):
        build = NodeBuilder(node.origin)
        if node.output.dtype == np.float32 and pattern(build, node, flow):
            nodes = [*build.nodes[:-1], replace(build.nodes[-1], outputs=node.outputs)]
            if all(map(accepts, nodes)):
                return nodes
    return None
