"""A product, a softmax and a second product, with the scaling, mask and transposes around them."""

import math
from dataclasses import dataclass

import numpy as np

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.decompositions.transformer import HEADS_FIRST
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.graph.patterns.matching import Dataflow, both_orders, scaling
from nndriver.graph.patterns.views import View
from nndriver.model.types import Shape
from nndriver.operators.attributes import Attention, Softmax

_MAX_STEPS = 8
_FLOAT32 = np.finfo(np.float32)


@dataclass
class _Scores:
    """What lies between the first product and the softmax."""

    product: Node
    scale: float
    cap: float = 0.0
    mask: Tensor = OMITTED
    masked_shape: Shape = ()
    """The shape that the scores have where the mask is added."""


def weighted_values(build: NodeBuilder, node: Node, flow: Dataflow) -> Tensor | None:
    softmax, second = flow.made_by(node.inputs[0], "SOFTMAX"), _extents(node)
    if softmax is None or second is None or not flow.is_private(node.inputs[0]):
        return None
    stacks, rows, width, span = second
    options, shape = softmax.attributes_as(Softmax), softmax.output.shape
    is_over_keys = (options.axis, shape[-1]) == (len(shape) - 1, span)
    scores = _scores(flow, softmax.inputs[0], options.beta) if is_over_keys else None
    first = _extents(scores.product) if scores else None
    if scores is None or first is None or first[:3] != (stacks, rows, span):
        return None
    depth, (queries, keys, _) = first[3], scores.product.inputs

    # The products see only stacks of matrices, so batch and heads are told from the shapes nearby.
    nearby = (scores.masked_shape, shape, flow.source(queries).shape, (1, stacks, rows, span))
    batch, heads, length, _ = next(
        each for each in nearby if len(each) == 4 and _holds(each, stacks, rows)
    )
    groups, mask = stacks // batch, _mask(build, scores, (batch, heads, length, span))
    if mask is None:
        return None
    views = [View.traced(flow, keys, scales=True), View.traced(flow, node.inputs[1], scales=False)]
    shapes = (batch, groups, span, depth), (batch, groups, width, span)
    repeats = math.gcd(*map(_head_repeats, views, shapes))
    queried = _arranged(
        View.traced(flow, queries, scales=True), (batch, heads, length, depth), HEADS_FIRST
    ) or _arranged(View.of(queries), (batch, heads, length, depth), HEADS_FIRST)
    keyed, valued = (
        _arranged(view, extents, order, repeats) or _arranged(View.of(given), extents, order)
        for view, given, extents, order in zip(
            views, (keys, node.inputs[1]), shapes, (HEADS_FIRST, (0, 3, 1, 2)), strict=True
        )
    )
    assert queried and keyed and valued
    scale = scores.scale * queried.factor * keyed.factor
    if not _FLOAT32.tiny < scale < _FLOAT32.max or not scores.cap < _FLOAT32.max:
        return None
    inputs = [
        queried.built(build, (batch, length, heads, depth)),
        keyed.built(build, (batch, span, groups // repeats, depth)),
        valued.built(build, (batch, span, groups // repeats, width)),
        mask,
    ]
    options_of_node = Attention(float(np.float32(scale)), float(np.float32(scores.cap)))
    result = build.add(
        "ATTENTION", inputs, node.output, (batch, length, heads, width), options_of_node
    )
    return build.reshape(build.transpose(result, HEADS_FIRST), node.output.shape)


def _extents(product: Node) -> tuple[int, int, int, int] | None:
    """How many matrices a product has, their rows and columns, and the length of a sum."""
    first, second, bias = product.inputs
    if bias is not OMITTED or not (first.size and second.size and second.is_float):
        return None
    if product.op == "MATMUL":
        return first.shape[0], first.shape[1], second.shape[1], second.shape[2]
    if second.data is not None:  # A layer with weights, which has its own kernels.
        return None
    return 1, first.size // second.shape[1], second.shape[0], second.shape[1]


def _holds(shape: Shape, stacks: int, rows: int) -> bool:
    """Whether [batch, heads, length, ...] can be the rows of the stacks, whole heads to each."""
    batch, heads, length, _ = shape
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
        if inner and not inner.cap and inner.mask is OMITTED:
            return _Scores(inner.product, inner.scale, cap=factor)
    if node.op == "ADD" and factor == 1:
        for data, mask in both_orders(node):
            fits = data.size == node.output.size
            inner = _scores(flow, data, factor, steps + 1) if fits else None
            if inner and inner.mask is OMITTED and data is not mask:
                return _Scores(inner.product, inner.scale, inner.cap, mask, node.output.shape)
    return None


def _mask(build: NodeBuilder, scores: _Scores, full: Shape) -> Tensor | None:
    """The mask with rank 4, or None if it cannot broadcast to [batch, heads, length, span]."""
    mask, shape = scores.mask, scores.masked_shape
    if mask is OMITTED:
        return mask
    extents = (1,) * (max(len(shape), 2) - len(mask.shape)) + mask.shape
    if shape == full:
        return build.reshape(mask, extents)
    leading = math.prod(extents[:-2])
    if shape[-2:] != full[2:] or leading not in (1, full[0] * full[1]):
        return None
    return build.reshape(mask, (*(full[:2] if leading > 1 else (1, 1)), *extents[-2:]))


def _head_repeats(view: View, shape: Shape) -> int:
    """How many neighbouring heads are copies of one, if nothing else is repeated."""
    axes = view.axes(shape)
    if not axes or not axes[1] or sum(stride == 0 for axis in axes for _, stride in axis) != 1:
        return 1
    extent, stride = axes[1][-1]
    return extent if stride == 0 else 1


def _arranged(view: View, shape: Shape, order: Shape, repeats: int = 1) -> View | None:
    """The view with its axes in that order, and one of each `repeats` heads."""
    axes = view.axes(shape)
    if axes is None:
        return None
    if repeats > 1:
        axes[1].pop()
    arranged = view.with_axes(axes[axis] for axis in order)
    return None if arranged.repeats else arranged
