"""Decides which nodes share a kernel.

A kernel stores one tensor. Every other node in it is a function from an index to a value, called
where the value is needed. At most one node, the anchor, needs a whole work group to cooperate.
"""

import math
from dataclasses import dataclass, field, replace

from nndriver.graph.ir import Graph, Node, Tensor
from nndriver.operators.attributes import Axis, Regions, Window
from nndriver_opencl.kernels.operators import detection
from nndriver_opencl.kernels.operators.convolution import PRODUCTS, depth_of
from nndriver_opencl.kernels.operators.reduction import term_count
from nndriver_opencl.kernels.registry import ELEMENTWISE, is_anchor
from nndriver_opencl.kernels.writer import Group

# These bound the source of a kernel, and keep its arguments within OpenCL's 1024 bytes.
_MAX_NODES = 24
_MAX_INPUTS = 48
_MAX_CONCATENATED = 16
_MAX_COPIES = 32
_LAUNCH_WORTH = 4_000_000
"""Evaluations that may be repeated to save one launch."""


@dataclass
class _Draft:
    """A group of nodes that may still grow."""

    nodes: list[Node]
    anchor: Node | None
    root: Node
    epilogue: list[Node] = field(default_factory=list)

    def has_room_for(self, nodes: list[Node]) -> bool:
        together = self.nodes + nodes
        inputs = sum(len(node.inputs) for node in together)
        return len(together) <= _MAX_NODES and inputs <= _MAX_INPUTS


def fuse(graph: Graph) -> list[Group]:
    """The graph's kernels, in execution order."""
    graph = replace(graph, nodes=tuple(part for n in graph.nodes for part in _expanded(n)))
    consumers, outputs = graph.consumers(), set(graph.outputs)
    sole_reader = {
        tensor: readers[0]
        for tensor, readers in consumers.items()
        if len(readers) == 1 and tensor not in outputs
    }
    drafts: dict[Node, _Draft] = {}
    for node in reversed(graph.nodes):  # The later of two convolutions takes their sum.
        if is_anchor(node):
            _claim_epilogue(node, sole_reader, drafts)
    _inline_producers(graph, sole_reader, drafts)
    for node in graph.nodes:
        _merge_depthwise(node, sole_reader, drafts)
    return [
        Group(
            tuple(draft.nodes),
            node.output,
            draft.anchor,
            frozenset(each.output for each in draft.epilogue),
        )
        for node in graph.nodes
        if (draft := drafts[node]).root is node
    ]


def _expanded(node: Node) -> list[Node]:
    return detection.expanded(node) if node.op == detection.OPERATOR else _narrowed(node)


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


def _claim_epilogue(
    anchor: Node, sole_reader: dict[Tensor, Node], drafts: dict[Node, _Draft]
) -> None:
    draft = drafts[anchor] = _Draft([anchor], anchor, anchor)
    while (
        (reader := sole_reader.get(draft.root.output))
        and reader not in drafts
        and (reader.op in ELEMENTWISE or reader.op == "RESHAPE")
        and reader.output.size == anchor.output.size
        and draft.has_room_for([reader])
    ):
        drafts[reader], draft.root = draft, reader
        draft.nodes.append(reader)
        draft.epilogue.append(reader)


def _inline_producers(
    graph: Graph, sole_reader: dict[Tensor, Node], drafts: dict[Node, _Draft]
) -> None:
    evaluations: dict[Node, float] = {}
    copies: dict[Node, int] = {}
    partly_read: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in drafts:
            continue
        reader = sole_reader.get(node.output)
        if reader is not None and (not is_anchor(reader) or node.output not in reader.inputs[1:]):
            reads, sites = _reads_for_each_output(reader, node.output)
            reads *= evaluations.get(reader, reader.output.size)
            sites *= copies.get(reader, 1)
            _, own_sites = _reads_for_each_output(node, node.inputs[0])
            repeated = (reads - node.output.size) * own_sites
            if reader in partly_read or not _reads_every_element(reader):
                partly_read.add(node)
            if (
                not (node in partly_read and _may_fault(node))
                and (repeated <= _LAUNCH_WORTH or node.op == "RESHAPE")
                and sites * own_sites <= _MAX_COPIES
                and drafts[reader].has_room_for([node])
            ):
                drafts[node], evaluations[node], copies[node] = drafts[reader], reads, sites
                drafts[node].nodes.append(node)
                continue
        partly_read.discard(node)
        drafts[node] = _Draft([node], None, node)


def _reads_every_element(reader: Node) -> bool:
    picks = ("SLICE", "GATHER", "GATHER_ND", "BATCH_TO_SPACE_ND", "RESIZE_BILINEAR")
    return reader.op not in picks and not isinstance(reader.attributes, Window | Regions)


def _may_fault(node: Node) -> bool:
    """Such a node must be computed whole, so that it fails wherever the reference does."""
    if node.op in ("GATHER", "GATHER_ND", "FLOOR_DIV", "FLOOR_MOD", "TRUNCATE_DIV"):
        by = node.inputs[1]
        return by.data is None and not by.is_float
    return node.op in ("ROI_ALIGN", "ROI_POOLING", "AXIS_ALIGNED_BBOX_TRANSFORM")


def _reads_for_each_output(reader: Node, tensor: Tensor) -> tuple[float, int]:
    """How often one output element reads the tensor, and from how many places in the source."""
    if reader.op in PRODUCTS:
        depth = depth_of(reader)
        return depth / min(reader.output.shape[-1], 32), 4  # A group's channels share each read.
    if reader.op == "DEPTHWISE_CONV_2D":
        taps = math.prod(reader.attributes_as(Window).size)
        return taps, taps
    if reader.op == "SOFTMAX":
        return 3, 3
    if reader.op == "RESIZE_BILINEAR":
        return 4, 4
    if reader.op in ("ROI_ALIGN", "ROI_POOLING"):
        return 16, 4  # Typically four samples of four pixels.
    if reader.op == "TOP_INDEXES":
        return tensor.shape[1] ** 2, 2
    if reader.op == "CONCATENATION":
        return tensor.size / reader.output.size, reader.inputs.count(tensor)
    count = term_count(reader) or reader.inputs.count(tensor)
    return count, 1 if is_anchor(reader) else count


def _merge_depthwise(
    node: Node, sole_reader: dict[Tensor, Node], drafts: dict[Node, _Draft]
) -> None:
    """Computes a depthwise layer inside the pointwise one after it, straight into local memory."""
    if node.op != "DEPTHWISE_CONV_2D":
        return
    depthwise = drafts[node]
    reader = sole_reader.get(depthwise.root.output)
    if (
        reader is not None
        and reader.op == "CONV_2D"
        and depthwise.root.output not in reader.inputs[1:]
        and reader.attributes_as(Window).size == (1, 1)
        and math.prod(node.attributes_as(Window).size) <= 49
        and drafts[reader].has_room_for(depthwise.nodes)
    ):
        drafts[reader].nodes += depthwise.nodes
        drafts.update(dict.fromkeys(depthwise.nodes, drafts[reader]))
