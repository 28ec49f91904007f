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
from nndriver.operators.attributes import Attention, Softmax
from nndriver.operators.binding import permuted

_MAX_STEPS = 8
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
    if scores is None or first is None or first.columns != span:
        return None
    queries, keys, _ = scores.product.inputs

    # The products see only stacks of matrices, so batch and heads are told from the shapes nearby.
    nearby = (scores.masked_shape, shape, flow.source(queries).shape, (1, *first[:3]))
    fitting = (x for x in nearby if len(x) == 4 and _holds(x, first) and _holds(x, second))
    if (found := next(fitting, None)) is None:
        return None
    batch, heads, length, _ = found
    mask = _mask(build, scores, (batch, heads, length, span))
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
    if mask is None or arranged is None:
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
            return _Scores(inner.product, inner.scale, cap=factor)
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


def _mask(build: NodeBuilder, scores: _Scores, full: Shape) -> Tensor | None:
    """The masks' sum with rank 4, or None if it cannot broadcast to the scores' `full` shape."""
    if not scores.masks:
        return OMITTED
    addends = [_addend(build, each) for each in scores.masks]
    mask, shape = reduce(partial(build.apply, "ADD"), addends), scores.masked_shape
    extents = (1,) * (max(len(shape), 2) - len(mask.shape)) + mask.shape
    if shape == full:
        return build.reshape(mask, extents)
    leading = math.prod(extents[:-2])
    if shape[-2:] != full[2:] or leading not in (1, full[0] * full[1]):
        return None
    return build.reshape(mask, (*(full[:2] if leading > 1 else (1, 1)), *extents[-2:]))
