"""The layers of transformers, for backends that do not take them whole."""

import numpy as np

from nndriver.budget import check_room
from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.registry import falls_back
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.operators.attributes import Attention, Norm, Softmax

HEADS_FIRST = (0, 2, 1, 3)
"""Between [batch, position, head, depth] and [batch, head, position, depth], both ways."""


def _normalized(build: NodeBuilder, node: Node, data: Tensor) -> Tensor:
    apply, gain = build.apply, node.inputs[1]
    power = build.reduce("MEAN", apply("MUL", data, data), -1)
    result = apply(
        "MUL", data, apply("RSQRT", apply("ADD", power, node.attributes_as(Norm).epsilon))
    )
    return result if gain is OMITTED else apply("MUL", result, gain)


@falls_back("RMS_NORM", into=["MUL", "MEAN", "ADD", "RSQRT"])
def _rms_norm(build: NodeBuilder, node: Node) -> Tensor:
    return _normalized(build, node, node.inputs[0])


@falls_back("LAYER_NORM", into=["SUB", "MUL", "MEAN", "ADD", "RSQRT"])
def _layer_norm(build: NodeBuilder, node: Node) -> Tensor:
    data, _, bias = node.inputs
    result = _normalized(build, node, build.apply("SUB", data, build.reduce("MEAN", data, -1)))
    return result if bias is OMITTED else build.apply("ADD", result, bias)


@falls_back("ATTENTION", into=["TRANSPOSE", "MATMUL", "MUL", "DIV", "TANH", "ADD", "SOFTMAX"])
def _attention(build: NodeBuilder, node: Node) -> Tensor:
    """The heads of a group are more rows of one product, so keys and values are not repeated."""
    (queries, keys, values, mask), options = node.inputs, node.attributes_as(Attention)
    (batch, length, heads, _), (_, span, groups, _) = queries.shape, keys.shape

    def product(first: Tensor, second: Tensor) -> Tensor:
        a, b = (build.reshape(x, (batch * groups, -1, x.shape[3])) for x in (first, second))
        result = build.add("MATMUL", [a, b, OMITTED], node.output, (*a.shape[:2], b.shape[1]))
        return build.reshape(result, (batch, heads, length, -1))

    scaled = build.apply("MUL", build.transpose(queries, HEADS_FIRST), options.scale)
    scores = product(scaled, build.transpose(keys, HEADS_FIRST))
    if cap := options.logit_cap:
        scores = build.apply("MUL", build.apply("TANH", build.apply("DIV", scores, cap)), cap)
    if mask is not OMITTED:
        scores = build.apply("ADD", scores, mask)
    shares = build.add("SOFTMAX", [scores], scores, (batch, heads, length, span), Softmax(3, 1.0))
    return build.transpose(product(shares, build.transpose(values, (0, 2, 3, 1))), HEADS_FIRST)


@falls_back(
    "DYNAMIC_UPDATE_SLICE",
    into=["SLICE", "MAXIMUM", "MINIMUM", "SUB", "GATHER", "EQUAL", "SELECT", "LOGICAL_AND"],
)
def _update_slice(build: NodeBuilder, node: Node) -> Tensor:
    """Spreads the update over the operand's shape, and selects it where it belongs."""
    operand, update, starts = node.inputs
    if not update.size:
        return operand

    def within(indexes: Tensor, last: int) -> Tensor:
        return build.apply("MINIMUM", build.apply("MAXIMUM", indexes, 0), last)

    inside = None
    for axis, (extent, count) in enumerate(zip(operand.shape, update.shape, strict=True)):
        if count == extent:
            continue
        check_room(16 * extent, "its indexes")
        start = within(build.take(starts, 0, range(axis, axis + 1)), extent - count)
        offsets = build.apply("SUB", constant(np.arange(extent), np.int32), start)
        nearest = within(offsets, count - 1)
        if count > 1:
            update = build.gather(update, nearest, axis)
        along = [extent if each == axis else 1 for each in range(len(operand.shape))]
        hits = build.reshape(build.apply("EQUAL", offsets, nearest), along)
        inside = hits if inside is None else build.apply("LOGICAL_AND", inside, hits)
    return update if inside is None else build.apply("SELECT", inside, update, operand)
