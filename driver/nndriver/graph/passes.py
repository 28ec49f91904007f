"""Rewrites that make a graph cheaper on any backend, and keep its results exactly."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from nndriver.graph.ir import Graph, Node, Tensor
from nndriver.graph.quantized import stored_bounds
from nndriver.operators.attributes import Clamp, Pad, Slice, Transpose, Window

Rule = Callable[[Node, Mapping[Tensor, Node]], Node | None]
"""Given a node and the producers of earlier tensors, a node with the same outputs, or None."""


def _as_reshape(node: Node, source: Tensor) -> Node:
    return replace(node, op="RESHAPE", inputs=(source,), attributes=None)


def _is_identity(node: Node) -> bool:
    if node.op != "RESHAPE":
        return False
    source, result = node.inputs[0], node.output
    return (source.shape, source.quantization) == (result.shape, result.quantization)


def merge_transposes(node: Node, producers: Mapping[Tensor, Node]) -> Node | None:
    if node.op != "TRANSPOSE":
        return None
    earlier = producers.get(node.inputs[0])
    if earlier is None or earlier.op != "TRANSPOSE":
        return None
    first = earlier.attributes_as(Transpose).permutation
    order = tuple(first[axis] for axis in node.attributes_as(Transpose).permutation)
    return replace(node, inputs=earlier.inputs, attributes=Transpose(order))


def transpose_to_reshape(node: Node, producers: Mapping[Tensor, Node]) -> Node | None:
    """A transpose that moves only axes of extent 1 moves no data."""
    if node.op != "TRANSPOSE":
        return None
    source = node.inputs[0]
    moved = [axis for axis in node.attributes_as(Transpose).permutation if source.shape[axis] != 1]
    return _as_reshape(node, source) if moved == sorted(moved) else None


def merge_reshapes(node: Node, producers: Mapping[Tensor, Node]) -> Node | None:
    earlier = producers.get(node.inputs[0]) if node.op == "RESHAPE" else None
    return _as_reshape(node, earlier.inputs[0]) if earlier and earlier.op == "RESHAPE" else None


def drop_idle_clamp(node: Node, producers: Mapping[Tensor, Node]) -> Node | None:
    """Drops a clamp to the range of the quantized type, which converters often leave in."""
    if node.op != "CLAMP":
        return None
    source, result = node.inputs[0], node.output
    if source.quantization is None or source.quantization != result.quantization:
        return None
    limits = np.iinfo(result.dtype)
    idle = stored_bounds(node.attributes_as(Clamp), result) == (limits.min, limits.max)
    return _as_reshape(node, source) if idle else None


def fold_pad_into_convolution(node: Node, producers: Mapping[Tensor, Node]) -> Node | None:
    if node.op not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        return None
    pad = producers.get(node.inputs[0])
    if pad is None or pad.op != "PAD" or len(pad.inputs) > 1:
        return None
    source, padding, window = pad.inputs[0], pad.attributes_as(Pad), node.attributes_as(Window)
    if (
        padding.value not in (None, source.zero_point)
        or source.size == 0
        or source.quantization != pad.output.quantization
        or source.shape[::3] != pad.output.shape[::3]
    ):
        return None
    before = (window.before[0] + padding.before[1], window.before[1] + padding.before[2])
    return replace(
        node, inputs=(source, *node.inputs[1:]), attributes=replace(window, before=before)
    )


def drop_idle_movement(node: Node, producers: Mapping[Tensor, Node]) -> Node | None:
    if node.op not in ("SLICE", "PAD", "TILE") or node.inputs[0].size != node.output.size:
        return None
    reverses = node.op == "SLICE" and min(node.attributes_as(Slice).step, default=1) < 0
    return None if reverses else _as_reshape(node, node.inputs[0])


def drop_empty_parts(node: Node, producers: Mapping[Tensor, Node]) -> Node | None:
    if node.op != "CONCATENATION" or all(part.size for part in node.inputs):
        return None
    return replace(node, inputs=tuple(part for part in node.inputs if part.size))


RULES: tuple[Rule, ...] = (
    merge_transposes,
    transpose_to_reshape,
    drop_idle_clamp,
    drop_idle_movement,
    merge_reshapes,
    fold_pad_into_convolution,
    drop_empty_parts,
)


def simplify(graph: Graph) -> Graph:
    """Applies the rules, makes every empty tensor a constant, and drops what no output needs."""
    producers: dict[Tensor, Node] = {}
    substitutes: dict[Tensor, Tensor] = {}
    nodes, outputs = [], set(graph.outputs)
    for node in graph.nodes:
        if not any(tensor.size for tensor in node.outputs):
            continue
        inputs = tuple(_constant_if_empty(substitutes.get(t, t)) for t in node.inputs)
        node = node if inputs == node.inputs else replace(node, inputs=inputs)
        for rule in RULES:
            node = rule(node, producers) or node
        if _is_identity(node) and node.output not in outputs:
            substitutes[node.output] = node.inputs[0]
            continue
        producers.update(dict.fromkeys(node.outputs, node))
        nodes.append(node)
    return _without_dead_nodes(replace(graph, nodes=tuple(nodes)))


def _constant_if_empty(tensor: Tensor) -> Tensor:
    if tensor.size or tensor.data is not None:
        return tensor
    return replace(tensor, data=np.zeros(tensor.shape, tensor.dtype))


def _without_dead_nodes(graph: Graph) -> Graph:
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    inputs = tuple(tensor for tensor in graph.inputs if tensor in needed)
    return replace(graph, inputs=inputs, nodes=tuple(reversed(kept)))
