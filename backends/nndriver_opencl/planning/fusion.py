"""Decides which nodes share a kernel.

A kernel stores one tensor. Every other node in it is a function from an index to a value, called
where the value is needed. At most one node, the anchor, needs a whole work group to cooperate.
"""

import math
from dataclasses import dataclass, field

from nndriver.graph.ir import Graph, Node, Tensor
from nndriver.operators.attributes import Regions, Transpose, Window
from nndriver_opencl.kernels.operators import attention, fourier, narrow, update
from nndriver_opencl.kernels.operators.convolution import PRODUCTS, depth_of
from nndriver_opencl.kernels.operators.matrix_vector import can_fold, is_matrix_vector
from nndriver_opencl.kernels.operators.norm import NORMS
from nndriver_opencl.kernels.operators.reduction import term_count
from nndriver_opencl.kernels.registry import ELEMENTWISE, is_anchor, stands_alone
from nndriver_opencl.kernels.writer import Group
from nndriver_opencl.planning.rewrites import rewritten
from nndriver_opencl.targets.hardware import Hardware

# These bound the source of a kernel, and keep its arguments within OpenCL's 1024 bytes.
_MAX_NODES = 24
_MAX_INPUTS = 48
_MAX_COPIES = 32
_LONGEST_BRANCHING = 10
_SHARING_THREADS = 8
"""About how many read each element of a patch's update or mask."""
_LAUNCH_WORTH = 4_000_000
"""Evaluations that may be repeated to save one launch."""
_MERGE_WORTH = 6_000_000
"""The same for the merge of attention's parts, whose loads do not wait for each other."""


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
        shares = 2 if self.nodes[0].op == attention.OPERATOR else 1  # For queries, and for keys.
        return len(together) <= shares * _MAX_NODES and inputs <= shares * _MAX_INPUTS


class _Fuser:
    """Gives each node of a graph its draft."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.drafts = graph, dict[Node, _Draft]()
        self._readers = graph.consumers()
        for tensor in graph.outputs:  # It must be stored, so none of its readers may compute it.
            self._readers[tensor] = []
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._levels: dict[Tensor, int] = {}
        """The most anchors on a path to each computed tensor."""
        for node in graph.nodes:
            before = max((self._levels.get(each, 0) for each in node.inputs), default=0)
            self._levels[node.output] = before + (is_anchor(node) and not self._is_folded(node))
        self._evaluations: dict[Node, float] = {}
        self._copies: dict[Node, int] = {}
        self._partly_read: set[Node] = set()

        for node in reversed(graph.nodes):  # The later of two convolutions takes their sum.
            if is_anchor(node) and not self._is_folded(node):
                self._claim_epilogue(node)
        for node in reversed(graph.nodes):
            if node not in self.drafts and not self._inline(node):
                self.drafts[node] = _Draft([node], None, node)
        for node in graph.nodes:
            if node.op == "DEPTHWISE_CONV_2D":
                self._merge_depthwise(node)

    def _sole_reader(self, node: Node) -> Node | None:
        readers = self._readers[node.output]
        return readers[0] if len(readers) == 1 else None

    def _is_folded(self, node: Node) -> bool:
        reader = self._sole_reader(node)
        return reader is not None and can_fold(node, reader)

    def _claim_epilogue(self, anchor: Node) -> None:
        draft = self.drafts[anchor] = _Draft([anchor], anchor, anchor)
        longest = 0 if anchor.op in update.PATCHES or stands_alone(anchor) else _LONGEST_BRANCHING
        while (nodes := self._until_one_result(draft, longest)) and draft.has_room_for(nodes):
            self.drafts.update(dict.fromkeys(nodes, draft))
            draft.root = nodes[-1]
            draft.nodes += nodes
            draft.epilogue += nodes
            if len(nodes) > 1:  # Each branching doubles the copies of all that comes before it.
                longest = 1

    def _until_one_result(self, draft: _Draft, longest: int) -> list[Node]:
        """The readers of the draft's result, and theirs until they meet, as in x * sigmoid(x)."""
        pending, nodes = set(self._readers[draft.root.output]), list[Node]()
        while pending and len(nodes) < longest:
            nodes.append(node := min(pending, key=self._positions.__getitem__))
            pending.remove(node)
            if not self._may_follow(draft, node, {each.output for each in draft.nodes + nodes}):
                break
            if not pending:
                return nodes
            if not self._readers[node.output]:
                break
            pending.update(self._readers[node.output])
        return []

    def _may_follow(self, draft: _Draft, node: Node, inside: set[Tensor]) -> bool:
        anchor = draft.nodes[0]
        if is_matrix_vector(anchor):  # It would have to wait for a step that can run beside it.
            levels = (self._levels.get(each, 0) for each in node.inputs if each not in inside)
            if max(levels, default=0) >= self._levels[anchor.output]:
                return False
        return (
            node not in self.drafts
            and (node.op in ELEMENTWISE or node.op == "RESHAPE")
            and node.output.size == anchor.output.size
        )

    def _inline(self, node: Node) -> bool:
        """Puts the node into its readers' kernel, if they have just one and that is cheaper."""
        tensor, readers = node.output, self._readers[node.output]
        if not readers or not all(_may_compute(each, tensor) for each in readers):
            return False
        draft = self.drafts[readers[0]]
        # Rotary embeddings read each slice twice, and a step of its own would cost far more.
        repeats = draft.nodes[0].op in (attention.OPERATOR, *update.EMITTERS)
        is_free = repeats and (_keeps_rows(node) or node.attributes is update.PREVIEW)
        first = draft.nodes[0]
        if node.op == "TRANSPOSE" and first.op == attention.OPERATOR:
            is_free |= attention.shape_of(first).has_few_queries  # Else it copies a whole cache.
        if len(readers) > 1 and not (repeats and all(self.drafts[r] is draft for r in readers)):
            return False
        if node.op == attention.MERGE and first.op in PRODUCTS and not is_matrix_vector(first):
            return False  # A tiled product fetches only stored rows ahead of their use.
        reads, sites = 0.0, 0
        for reader in readers:
            its_reads, its_sites = _reads_for_each_output(reader, tensor)
            reads += its_reads * self._evaluations.get(reader, reader.output.size)
            sites += its_sites * self._copies.get(reader, 1)
        _, own_sites = _reads_for_each_output(node, node.inputs[0])
        is_partly_read = any(r in self._partly_read or not _reads_every_element(r) for r in readers)
        worth = _MERGE_WORTH if node.op == attention.MERGE else _LAUNCH_WORTH
        is_cheap = (reads - tensor.size) * own_sites <= worth or node.op == "RESHAPE"
        if not self._is_folded(node) and not (
            not (is_partly_read and _may_fault(node))
            and (is_cheap or is_free)
            and sites * own_sites <= _MAX_COPIES
            and draft.has_room_for([node])
        ):
            return False
        self.drafts[node], self._evaluations[node], self._copies[node] = draft, reads, sites
        draft.nodes.append(node)
        if is_partly_read:
            self._partly_read.add(node)
        return True

    def _merge_depthwise(self, node: Node) -> None:
        """Computes it inside the pointwise layer after it, straight into local memory."""
        depthwise = self.drafts[node]
        reader = self._sole_reader(depthwise.root)
        if (
            reader is not None
            and reader.op == "CONV_2D"
            and depthwise.root.output not in reader.inputs[1:]
            and reader.attributes_as(Window).size == (1, 1)
            and math.prod(node.attributes_as(Window).size) <= 49
            and self.drafts[reader].has_room_for(depthwise.nodes)
        ):
            self.drafts[reader].nodes += depthwise.nodes
            self.drafts.update(dict.fromkeys(depthwise.nodes, self.drafts[reader]))


def fuse(graph: Graph, hardware: Hardware) -> list[Group]:
    """The graph's kernels, in execution order."""
    graph = rewritten(graph, hardware)
    drafts = _Fuser(graph).drafts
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


def _may_compute(reader: Node, tensor: Tensor) -> bool:
    """Whether the reader can call a function for that input, or needs it in memory."""
    if stands_alone(reader):
        return False
    if reader.op in update.PATCHES:
        return tensor is not reader.inputs[0]
    needs_others = is_anchor(reader) and reader.op != attention.OPERATOR
    return not needs_others or tensor not in reader.inputs[1:]


def _keeps_rows(node: Node) -> bool:
    """Whether it is a view whose neighbouring elements are neighbours in its input too."""
    if isinstance(node.attributes, Transpose):
        return node.attributes.permutation[-1] == len(node.output.shape) - 1
    return node.op in ("RESHAPE", "SLICE")


def _reads_every_element(reader: Node) -> bool:
    picks = (
        "SLICE",
        "GATHER",
        "GATHER_ND",
        "BATCH_TO_SPACE_ND",
        "RESIZE_BILINEAR",
        fourier.OPERATOR,
        *update.EMITTERS,
    )
    if reader.op == attention.OPERATOR:  # It does, but a fault there would follow a cache's patch.
        return False
    return reader.op not in picks and not isinstance(reader.attributes, Window | Regions)


def _may_fault(node: Node) -> bool:
    """Such a node must be computed whole, so that it fails wherever the reference does."""
    if node.op in ("GATHER", "GATHER_ND", "FLOOR_DIV", "FLOOR_MOD", "TRUNCATE_DIV"):
        by = node.inputs[1]
        return by.data is None and not by.is_float
    return node.op in (narrow.GATHER, "ROI_ALIGN", "ROI_POOLING", "AXIS_ALIGNED_BBOX_TRANSFORM")


def _reads_for_each_output(reader: Node, tensor: Tensor) -> tuple[float, int]:
    """How often one output element reads the tensor, and from how many places in the source."""
    if is_matrix_vector(reader):
        return depth_of(reader) / 4, 4  # A quad of channels shares each read.
    if reader.op == attention.OPERATOR:
        return attention.reads_of(reader, tensor) / reader.output.size, 2
    if reader.op == attention.MERGE:
        return tensor.shape[3], tensor.shape[3]
    if reader.op in update.PATCHES:  # A preview's threads each compute their part of it once.
        return _SHARING_THREADS * tensor.size / reader.output.size, 1
    if reader.op in PRODUCTS:
        depth = depth_of(reader)
        return depth / min(reader.output.shape[-1], 32), 4  # A group's channels share each read.
    if reader.op == "DEPTHWISE_CONV_2D":
        taps = math.prod(reader.attributes_as(Window).size)
        return taps, taps
    if reader.op in ("SOFTMAX", *NORMS):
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
