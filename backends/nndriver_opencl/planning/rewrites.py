"""Changes a graph into the nodes that kernels are made of, before they are fused."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

from nndriver.graph.ir import Graph, Node, Tensor
from nndriver.operators.attributes import Axis
from nndriver_opencl.kernels.operators import attention, fourier, reduction, update
from nndriver_opencl.kernels.operators.matrix_vector import can_fold
from nndriver_opencl.kernels.registry import EXPANSIONS, is_anchor
from nndriver_opencl.targets.hardware import Hardware

_MAX_CONCATENATED = 16
_MAX_PREVIEWED = 18
"""Nodes that are computed twice for one patch."""


def rewritten(graph: Graph, hardware: Hardware) -> Graph:
    for rewrite in (_with_patches, _with_late_patches, _with_own_norms):
        graph = replace(graph, nodes=tuple(rewrite(graph)))
    parts = (_expanded(node, hardware, graph.allows_half) for node in graph.nodes)
    return replace(graph, nodes=tuple(chain.from_iterable(parts)))


def _with_patches(graph: Graph) -> Iterator[Node]:
    """An update that keeps most of a variable's old value may need to write only the rest."""
    olds = {each.old for each in graph.variables if each.new is not None}
    for node in graph.nodes:
        if node.op == "RESHAPE" and node.inputs[0] in olds:
            olds.add(node.output)
        patch = update.as_patch(node)
        yield patch if patch and patch.inputs[0] in olds else node


def _with_late_patches(graph: Graph) -> Iterator[Node]:
    """A decoder's attention would wait a step for its caches' patches. It reads previews instead,
    which compute the few new elements again, and the patches move to the end.
    """
    readers, outputs = graph.consumers(), set(graph.outputs)
    producers = {output: node for node in graph.nodes for output in node.outputs}
    previews: dict[Tensor, Tensor] = {}
    late: list[Node] = []
    for node in graph.nodes:
        is_kept = node.op in update.PATCHES and node.output in outputs
        if is_kept and _has_few_queries(node.output, readers, outputs):
            for each in _computed_only_for(node, producers, readers, outputs):
                previews[each.output] = replace(each.output)
                inputs = tuple(previews.get(tensor, tensor) for tensor in each.inputs)
                copy = replace(each, inputs=inputs, outputs=(previews[each.output],))
                yield replace(copy, attributes=update.PREVIEW) if each is node else copy
            late.append(node)
        elif previews.keys().isdisjoint(node.inputs):
            yield node
        else:
            yield replace(node, inputs=tuple(previews.get(each, each) for each in node.inputs))
    yield from late


def _has_few_queries(
    cache: Tensor, readers: Mapping[Tensor, list[Node]], outputs: set[Tensor]
) -> bool:
    """Whether the only reader is attention with few queries, as its keys or its values, in
    whichever order the cache has their axes.
    """
    if len(readers[cache]) != 1:
        return False
    (reader,) = readers[cache]
    if reader.op in ("RESHAPE", "TRANSPOSE"):
        return reader.output not in outputs and _has_few_queries(reader.output, readers, outputs)
    return (
        reader.op == attention.OPERATOR
        and attention.shape_of(reader).has_few_queries
        and reader.inputs.count(cache) == reader.inputs[1:3].count(cache) == 1
    )


def _computed_only_for(
    patch: Node,
    producers: Mapping[Tensor, Node],
    readers: Mapping[Tensor, list[Node]],
    outputs: set[Tensor],
) -> list[Node]:
    """The patch, after the light nodes that nothing else needs, in execution order."""
    found = [patch]
    for node in found:  # A node joins after all its readers, so the reverse is in order.
        for tensor in node.inputs[node is patch :]:
            source = producers.get(tensor)
            if (
                source is not None
                and source not in found
                and len(found) < _MAX_PREVIEWED
                and len(source.outputs) == 1
                and not is_anchor(source)
                and tensor not in outputs
                and all(each in found for each in readers[tensor])
            ):
                found.append(source)
    return found[::-1]


def _with_own_norms(graph: Graph) -> Iterator[Node]:
    """Where every reader of a norm can fold it in, each gets a copy."""
    readers, outputs = graph.consumers(), set(graph.outputs)
    shared: dict[Node, Node] = {}
    for node in graph.nodes:
        users = readers[node.outputs[0]]
        if users and node.outputs[0] not in outputs and all(can_fold(node, u) for u in users):
            shared.update(dict.fromkeys(users, node))
        elif norm := shared.get(node):
            own = replace(norm.output)
            yield replace(norm, outputs=(own,))
            yield replace(node, inputs=(own, *node.inputs[1:]))
        else:
            yield node


def _expanded(node: Node, hardware: Hardware, half: bool) -> list[Node]:
    if node.op == attention.OPERATOR:
        return attention.expanded(node, hardware, half)
    if node.op == fourier.WHOLE:
        return fourier.expanded(node, hardware)
    if node.op in reduction.REDUCTIONS:
        return reduction.expanded(node, hardware)
    return EXPANSIONS.get(node.op, _narrowed)(node)


def _narrowed(node: Node) -> list[Node]:
    """A very wide concatenation as a tree of narrow ones."""
    if node.op != "CONCATENATION" or len(node.inputs) <= _MAX_CONCATENATED:
        return [node]
    axis, branches = node.attributes_as(Axis).axis, []
    for start in range(0, len(node.inputs), _MAX_CONCATENATED):
        parts, shape = node.inputs[start : start + _MAX_CONCATENATED], list(node.output.shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        joined = replace(node.output, shape=tuple(shape))
        branches.append(replace(node, inputs=parts, outputs=(joined,)))
    return branches + _narrowed(replace(node, inputs=tuple(each.output for each in branches)))
