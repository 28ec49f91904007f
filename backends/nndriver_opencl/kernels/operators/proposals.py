"""The HAL's operators for two-stage detectors.

Those that select boxes have room for all candidates in their outputs, and one more output that
says how many rows are in use.
"""

import math

import numpy as np

from nndriver.graph import boxes as agreed
from nndriver.graph.ir import Node
from nndriver.operators.attributes import Keypoints, Proposals, Suppression
from nndriver.operators.binding import TO_NHWC
from nndriver_opencl.kernels.operators.routines import Expansion
from nndriver_opencl.kernels.operators.suppression import Rule, suppressed
from nndriver_opencl.kernels.syntax import float_literal


def _lowered(options: Suppression) -> str:
    if options.kernel == "gaussian":
        return f"score * exp(-overlap * overlap / {float_literal(options.sigma)})"
    factor = "1 - overlap" if options.kernel == "linear" else "0"
    return f"score * (overlap < {float_literal(options.overlap_threshold)} ? 1 : {factor})"


def limit_boxes(node: Node) -> list[Node]:
    build, (scores, boxes, images) = Expansion(node), node.inputs
    options, (count, classes) = node.attributes_as(Suppression), scores.shape
    rule = Rule(
        range(1, classes),
        count,
        f"score >= {float_literal(options.score_threshold)}",
        f"score >= {float_literal(options.lowered_score_threshold)}",
        _lowered(options),
        own_boxes=True,
    )
    all_boxes, all_scores = (build.reshape(each, (1, *each.shape)) for each in (boxes, scores))
    chosen = suppressed(build, all_boxes, all_scores, rule, images)
    inputs = {"chosen": chosen, "boxes": boxes, "images": images}
    keys = build.routine(
        "ORDER_BOXES",
        scores.size,
        np.int64,
        (scores.size,),
        inputs,
        count=count,
        classes=classes,
        limit=options.limit,
        cause=agreed.BAD_BOX,
    )
    inputs["keys"] = build.sorted(keys)
    table = build.routine("LIST_BOXES", scores.size, np.int32, (scores.size, 8), inputs)
    return build.finish(*build.columns(table, node.outputs[:-1]), build.used_rows(table))


def most_proposals(node: Node) -> tuple[int, int]:
    """For each image: how many anchors are candidates, and how many of those can be chosen."""
    options, anchors = node.attributes_as(Proposals), math.prod(node.inputs[0].shape[1:])
    candidates = min(options.candidate_limit or anchors, anchors)
    return candidates, min(options.limit or candidates, candidates)


def propose(node: Node) -> list[Node]:
    build, (scores, deltas, anchors, sizes) = Expansion(node), node.inputs
    options, images = node.attributes_as(Proposals), scores.shape[0]
    if options.channels_first:
        scores, deltas = (build.transpose(each, TO_NHWC) for each in (scores, deltas))
    (count, rounds), inputs = most_proposals(node), {"scores": scores, "anchors": anchors}
    shape = images, scores.size // images
    keys = build.routine("SCORE_KEYS", scores.size, np.int64, shape, inputs, cause=agreed.BAD_BOX)
    inputs |= {"keys": build.sorted(keys), "deltas": deltas, "sizes": sizes}
    candidates = build.routine(
        "MOVE_ANCHORS", images * count, np.float32, (images, count, 5), inputs, options=options
    )
    stays = f"!(overlap >= {float_literal(options.overlap_threshold)})"
    rule = Rule(range(4, 5), rounds, "score == score", stays)
    inputs = {"chosen": suppressed(build, candidates, candidates, rule), "candidates": candidates}
    rows = images * rounds
    table = build.routine("LIST_PROPOSALS", rows, np.int32, (rows, 7), inputs, rounds=rounds)
    return build.finish(*build.columns(table, node.outputs[:-1]), build.used_rows(table))


def keypoints(node: Node) -> list[Node]:
    build, (heatmaps, boxes), count = Expansion(node), node.inputs, node.outputs[0].size
    if node.attributes_as(Keypoints).channels_first:
        heatmaps = build.transpose(heatmaps, TO_NHWC)
    table = build.routine(
        "FIND_KEYPOINTS",
        count,
        np.int32,
        (count, 3),
        {"heatmaps": heatmaps, "boxes": boxes},
        tolerance=agreed.flat_peak(heatmaps),
        furthest=agreed.FURTHEST_PEAK,
        cause=agreed.BAD_BOX,
    )
    return build.finish(*build.columns(table, node.outputs))
