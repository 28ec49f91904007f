"""A product, a softmax and a second product, with the scaling, mask and transposes around them."""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.transformer import HEADS_FIRST
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.graph.patterns.matching import Dataflow, both_orders, scaling
from nndriver.graph.patterns.views import View
from nndriver.model.types import Shape
from nndriver.operators.attributes import Attention, Softmax, Transpose
from nndriver.operators.binding import permuted

_MAX_STEPS = 8
_MOST_STACKED_HEADS = 16  # More are likelier to be the positions of a single head.
_ABSORBS_SCORES = -1e30  # Adding a score below 1e22 leaves a float32 this low as it is.
_FLOAT32 = np.finfo(np.float32)


@dataclass
class _Scores:
    """What lies between the first product and the softmax."""

    product: Node
    scale: float
    cap: float = 0.0
    masks: tuple[Tensor | Node, ...] = ()
    """What is added, such as a bias for each position and then a mask. Or a SELECT that masks."""
    masked_shape: Shape = ()
    """The shape that the scores have where the masks are added."""
    is_transposed: bool = False
    """Whether the product is of keys by queries, as Keras writes it."""


class _Product(NamedTuple):
    """The extents of a stack of matrix products."""

    stacks: int
    rows: int
    columns: int
    depth: int


def weighted_values(build: NodeBuilder, node: Node, flow: Dataflow) -> Tensor | None:
    softmax, second = flow.made_by(node.inputs[0], "SOFTMAX"), _extents(node)
    if softmax is None or second is None or not flow.is_private(node.inputs[0]):
        return None
    options, shape, span = softmax.attributes_as(Softmax), softmax.output.shape, second.depth
    is_over_keys = (options.axis, shape[-1]) == (len(shape) - 1, span)
    scores = _scores(flow, softmax.inputs[0], options.beta) if is_over_keys else None
    first = _extents(scores.product) if scores else None
    if scores is None or first is None:
        return None
    queries, keys, _ = scores.product.inputs
    if scores.is_transposed:
        queries, keys, first = keys, queries, first._replace(rows=first.columns, columns=first.rows)
    if first.columns != span:
        return None

    added = _sum_of_masks(build, scores)
    for batch, heads, length in _divisions(flow, queries, (scores.masked_shape, shape), first):
        full = batch, heads, length, span
        if _holds(full, second) and (mask := _mask(build, flow, added, scores.masked_shape, full)):
            break
    else:
        return None
    arranged = _by_group(
        _Operand.of(flow, keys, (batch, first.stacks // batch, span, first.depth), HEADS_FIRST),
        _Operand.of(
            flow,
            node.inputs[1],
            (batch, second.stacks // batch, second.columns, span),
            (0, 3, 1, 2),
            scales=False,
        ),
    )
    if arranged is None:
        return None
    keyed, valued = arranged
    queried = _Operand.of(flow, queries, (batch, heads, length, first.depth), HEADS_FIRST)[-1]
    scale = scores.scale * queried.view.factor * keyed.view.factor
    if not _FLOAT32.tiny < scale < _FLOAT32.max or not scores.cap < _FLOAT32.max:
        return None
    inputs = [*(each.view.built(build, each.shape) for each in (queried, keyed, valued)), mask]
    attributes = Attention(float(np.float32(scale)), float(np.float32(scores.cap)))
    result_shape = batch, length, heads, second.columns
    result = build.add("ATTENTION", inputs, node.output, result_shape, attributes)
    return build.reshape(build.transpose(result, HEADS_FIRST), node.output.shape)


class _Operand(NamedTuple):
    """Queries, keys or values as ATTENTION takes them: [batch, position, head, depth]."""

    view: View
    shape: Shape

    @classmethod
    def of(
        cls, flow: Dataflow, tensor: Tensor, shape: Shape, order: Shape, scales: bool = True
    ) -> list["_Operand"]:
        """The ways to read a product's input, whose `shape` has the heads on its second axis.

        The last has every head. One before it has one of each run of heads that are copies.
        """
        ways = []
        for view in (View.traced(flow, tensor, scales), View.of(tensor)):
            if (axes := view.axes(shape)) is None:
                continue
            if axes[1] and axes[1][-1][1] == 0:
                fewer = (shape[0], shape[1] // axes[1].pop()[0], *shape[2:])
            else:
                fewer = shape
            arranged = view.with_axes(axes[axis] for axis in order)
            if not arranged.repeats:
                ways.append(cls(arranged, permuted(fewer, order)))
                if fewer == shape:
                    break
        return ways


def _by_group(keys: list[_Operand], values: list[_Operand]) -> tuple[_Operand, _Operand] | None:
    """The first ways to read them that agree on the number of groups."""
    return next(((k, v) for k in keys for v in values if k.shape[2] == v.shape[2]), None)


def _extents(product: Node) -> _Product | None:
    first, second, bias = product.inputs
    if bias is not OMITTED or not (first.size and second.size and second.is_float):
        return None
    if product.op == "MATMUL":
        return _Product(*first.shape[:2], *second.shape[1:])
    if second.data is not None:  # A layer with weights, which has its own kernels.
        return None
    return _Product(1, first.size // second.shape[1], *second.shape)


def _divisions(
    flow: Dataflow, queries: Tensor, score_shapes: tuple[Shape, ...], product: _Product
) -> list[Shape]:
    """The ways to take a product's rows as [batch, heads, length], the shortest length first.

    It sees only stacks of matrices, in which the heads that share keys may be more rows. So they
    are told from the shapes nearby.
    """
    while (node := flow.made_by(queries, "MUL", "DIV")) and (scaled := scaling(node)):
        queries = scaled[0]
    own = flow.source(queries).shape
    is_by_head = len(own) == 4 and product.rows <= _MOST_STACKED_HEADS * own[2]
    nearby = (own if is_by_head else (), *score_shapes, (1, *product[:3]))
    merged = ((x[0], math.prod(x[1:-2]), *x[-2:]) for x in nearby if len(x) >= 4)
    return sorted((x[:3] for x in merged if _holds(x, product)), key=lambda x: x[2])


def _holds(shape: Shape, product: _Product) -> bool:
    """Whether [batch, heads, length, ...] can be the rows of the stacks, whole heads to each."""
    (batch, heads, length, _), (stacks, rows, _, _) = shape, product
    is_whole = stacks % batch == 0 and heads % (stacks // batch) == 0
    return batch * heads * length == stacks * rows and is_whole


def _scores(flow: Dataflow, tensor: Tensor, factor: float, steps: int = 0) -> _Scores | None:
    """Follows a tensor, which is then multiplied by `factor`, back to the first product."""
    node = flow.producers.get(flow.source(tensor))
    if node is None or steps > _MAX_STEPS or not flow.is_private(tensor):
        return None
    if node.op in ("MATMUL", "FULLY_CONNECTED"):
        return _Scores(node, factor) if _extents(node) else None
    if scaled := scaling(node):
        return _scores(flow, scaled[0], factor * scaled[1], steps + 1)
    if node.op == "TANH":
        inner = _scores(flow, node.inputs[0], factor, steps + 1)
        if inner and not inner.cap and not inner.masks:
            return replace(inner, cap=factor)
    if node.op == "TRANSPOSE":
        inner = _scores(flow, node.inputs[0], factor, steps + 1)
        if inner and not inner.masks and not inner.is_transposed and _swaps(node, inner.product):
            return replace(inner, is_transposed=True)
    if node.op == "ADD" and factor == 1:
        for data, mask in both_orders(node):
            fits = data.size == node.output.size
            inner = _scores(flow, data, factor, steps + 1) if fits else None
            if inner and inner.masked_shape in ((), node.output.shape) and data is not mask:
                return replace(inner, masks=(*inner.masks, mask), masked_shape=node.output.shape)
    if node.op == "SELECT" and factor == 1:
        for data, filler in (node.inputs[1:], node.inputs[:0:-1]):
            fits = data.size == node.output.size and _absorbs_scores(filler)
            inner = _scores(flow, data, factor, steps + 1) if fits else None
            if inner and not inner.masks:  # The filler would not absorb an earlier mask.
                return replace(inner, masks=(node,), masked_shape=node.output.shape)
    return None


def _swaps(transpose: Node, product: Node) -> bool:
    """Whether it exchanges the rows and the columns of each of the product's matrices."""
    *stacks, rows, columns = range(len(shape := transpose.inputs[0].shape))
    extents, order = _extents(product), transpose.attributes_as(Transpose).permutation
    return extents is not None and (order, shape[-2:]) == ((*stacks, columns, rows), extents[1:3])


def _absorbs_scores(filler: Tensor) -> bool:
    return filler.data is not None and bool(np.all(filler.data <= _ABSORBS_SCORES))


def _addend(build: NodeBuilder, mask: Tensor | Node) -> Tensor:
    """For a SELECT: its filler where it masks, and otherwise 0."""
    if isinstance(mask, Tensor):
        return mask
    condition, *choices = mask.inputs
    fillers = [x.data if x.data is not None else np.zeros(()) for x in choices]
    # A converter may have broadcast the filler to the size of the scores.
    small = [constant(x.flat[0] if np.all(x == x.flat[0]) else x, np.float32) for x in fillers]
    shape = np.broadcast_shapes(*(each.shape for each in (condition, *small)))
    return build.add("SELECT", [condition, *small], mask.output, shape)


def _sum_of_masks(build: NodeBuilder, scores: _Scores) -> Tensor:
    """Converters add a constant mask of zeros where a model has none."""
    addends = (_addend(build, each) for each in scores.masks)
    needed = [each for each in addends if each.data is None or each.data.any()]
    return reduce(partial(build.apply, "ADD"), needed) if needed else OMITTED


def _mask(
    build: NodeBuilder, flow: Dataflow, mask: Tensor, shape: Shape, full: Shape
) -> Tensor | None:
    """What is added to scores of that shape, as it broadcasts to their `full` one, if it can."""
    if mask is OMITTED:
        return mask
    for view in (View.traced(flow, mask, scales=False), View.of(mask)):
        spread = view.tiled(mask.shape, shape)
        if spread is None or (axes := spread.axes(full)) is None:
            continue
        kept = [[loop for loop in axis if loop[1]] for axis in axes]
        extents = tuple(math.prod(extent for extent, _ in axis) for axis in kept)
        is_in_order = len(view.with_axes(kept).loops) <= 1
        if is_in_order and all(n in (1, whole) for n, whole in zip(extents, full, strict=True)):
            return build.reshape(view.source, extents)
    return None
