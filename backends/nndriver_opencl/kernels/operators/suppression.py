"""Greedy suppression of overlapping boxes, with a work group for each class of each image.

SUPPRESS takes boxes of [images, count, 4 or more], scores of [images, count, columns], and
optionally each box's own image. A group's int32 row holds the box that each round chose or -1,
then the bits of their scores, and then its working scores.
"""

from dataclasses import dataclass

import numpy as np

from nndriver.graph.builder import constant
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.model.structure import check_size
from nndriver.operators.attributes import Overlaps
from nndriver_opencl.kernels.operators.routines import Expansion, Source
from nndriver_opencl.kernels.syntax import float_literal
from nndriver_opencl.kernels.writer import Kernel, KernelWriter

OPERATOR = "SUPPRESS"


@dataclass(frozen=True)
class Rule:
    """Its strings are expressions of a box's `score`, and of its `overlap` with the last choice."""

    classes: range
    """Columns of the scores."""
    rounds: int
    admits: str
    stays: str
    lowered: str = "score"
    own_boxes: bool = False
    """Each column of the scores has four columns of the boxes."""
    requeues: bool = False
    """As in LiteRT's builtin: a chosen box stays in, and corners may come in any order."""


def suppressed(
    build: Expansion, boxes: Tensor, scores: Tensor, rule: Rule, images: Tensor = OMITTED
) -> Tensor:
    shape = scores.shape[0] * len(rule.classes), 2 * rule.rounds + scores.shape[1]
    check_size(shape, 4)
    return build.add(OPERATOR, [boxes, scores, images], constant(0, np.int32), shape, rule)


def suppression_kernel(writer: KernelWriter, node: Node) -> Kernel:
    boxes, scores, images = (Source(writer, each) for each in node.inputs)
    size = writer.hardware.reducing_group_size
    return writer.finish(
        "suppress",
        node.output.shape[0],
        size,
        {"ranks": ("long", size)},
        boxes=boxes,
        scores=scores,
        images=images,
        output=node.output,
        rule=node.attributes_as(Rule),
    )


def non_maximum(node: Node) -> list[Node]:
    build, (boxes, scores), options = Expansion(node), node.inputs, node.attributes_as(Overlaps)
    limit, admits = node.outputs[0].size, f"score > {float_literal(options.score_threshold)}"
    decay = float_literal(-0.5 / options.sigma) if options.sigma > 0 else None
    rule = Rule(
        range(1),
        min(limit, scores.size),
        admits,
        f"!(overlap >= {float_literal(options.overlap_threshold)}) && {admits}",
        f"score * exp({decay} * overlap * overlap)" if decay else "score",
        requeues=True,
    )
    table = suppressed(
        build, build.reshape(boxes, (1, -1, 4)), build.reshape(scores, (1, -1, 1)), rule
    )

    def part(number: int) -> Tensor:
        return build.take(table, 1, range(number * rule.rounds, (number + 1) * rule.rounds))

    lists = [build.apply("MAXIMUM", part(0), 0)]
    if len(node.outputs) == 3:
        lists.append(build.add("FROM_BITS", [part(1)], scores, lists[0].shape))
    is_used = build.cast(build.apply("GREATER_EQUAL", part(0), 0), np.int32)
    padded = (build.pad(each, [(0, 0), (0, limit - rule.rounds)]) for each in lists)
    return build.finish(*padded, build.reduce("REDUCE_SUM", is_used, 1))
