"""Box selection. A box is a row of two opposite corners, and overlaps are computed in float32."""

import heapq

import numpy as np

from nndriver.graph.boxes import check_count
from nndriver.graph.ir import Node, Tensor
from nndriver.model.types import Array
from nndriver.operators.attributes import Detection, Overlaps, Proposals, Suppression
from nndriver.operators.binding import TO_NHWC
from nndriver_reference.codecs import Body, decode_real, encode_real
from nndriver_reference.regions import check_boxes, moved_boxes

Found = list[tuple[int, int]]
"""Pairs of a box and a class, best first."""


def _reals(tensor: Tensor, stored: Array) -> Array:
    return decode_real(tensor, stored).astype(np.float32)


def _decode_boxes(encodings: Array, anchors: Array, options: Detection) -> Array:
    relative = encodings[:, :4].astype(np.float64) / options.scales
    centres = (relative[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
    halves = (np.exp(relative[:, 2:]) * anchors[:, 2:] / 2).astype(np.float32)
    return np.hstack([centres - halves, centres + halves])


def _overlaps(box: Array, others: Array) -> Array:
    area, areas = np.prod(box[2:] - box[:2]), np.prod(others[:, 2:] - others[:, :2], axis=1)
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.prod(np.maximum(sides, 0), axis=1)
    return np.where((area > 0) & (areas > 0), shared / (area + areas - shared), 0)


def _best_first(scores: Array) -> Array:
    return np.argsort(-scores, stable=True)


def _suppress(
    node: Node, boxes: Array, candidates: Array, threshold: float, limit: int | None
) -> list[int]:
    """Non-maximum suppression, best first. Only LiteRT keeps an overlap equal to the threshold."""
    too_much = np.greater if node.op.startswith("TFLITE") else np.greater_equal
    kept: list[int] = []
    while len(candidates) and len(kept) != limit:
        best, rest = candidates[0], candidates[1:]
        kept.append(int(best))
        candidates = rest[~too_much(_overlaps(boxes[best], boxes[rest]), threshold)]
    return kept


def _detections(node: Node, boxes: Array, scores: Array) -> list[Found]:
    """For each detection in one image, its box with each of its classes."""
    options = node.attributes_as(Detection)

    def select(ranks: Array, limit: int) -> list[int]:
        candidates = _best_first(ranks)[: np.count_nonzero(ranks >= options.score_threshold)]
        return _suppress(node, boxes, candidates, options.overlap_threshold, limit)

    if not options.per_class:
        return [
            [(box, label) for label in _best_first(scores[box])[: options.classes_per_detection]]
            for box in select(scores.max(axis=1), options.max_detections)
        ]
    limit = min(options.detections_per_class, options.max_detections)
    found = [
        (box, label)
        for label in range(options.class_count)
        for box in select(scores[:, label], limit)
    ]
    return [[pair] for pair in sorted(found, key=lambda p: -scores[p])[: options.max_detections]]


def detect_as_litert(node: Node, encodings: Array, scores: Array, anchors: Array) -> list[Array]:
    options = node.attributes_as(Detection)
    results = [np.zeros(output.shape, np.float32) for output in node.outputs]
    stride = 1 if options.per_class else options.classes_per_detection
    for image, ranks in enumerate(scores[:, :, -options.class_count :]):  # Without the background.
        boxes = _decode_boxes(encodings[image], anchors, options)
        detections = _detections(node, boxes, ranks)
        for number, pairs in enumerate(detections):
            for slot, (box, label) in enumerate(pairs, start=number * stride):
                values = boxes[box], label, ranks[box, label]
                for result, value in zip(results, values, strict=False):
                    result[image, slot] = value
        results[3][image] = len(detections)
    return results


def detect(node: Node, predictions: Array, deltas: Array, anchors: Array) -> list[Array]:
    options = node.attributes_as(Detection)
    results = [np.zeros(output.shape, output.dtype) for output in node.outputs]
    for image, scores in enumerate(predictions[:, :, 1:].astype(np.float32)):
        boxes = _decode_boxes(deltas[image], anchors, options)
        found = [pair for each in _detections(node, boxes, scores) for pair in each]
        del found[results[0].shape[1] :]
        for slot, (box, label) in enumerate(found):
            values = scores[box, label], boxes[box], label + options.first_label
            for result, value in zip(results, values, strict=False):
                result[image, slot] = value
        results[3][image] = len(found)
    return results


def _checked_count(node: Node, results: list[Array]) -> list[Array]:
    check_count(node, len(results[0]))
    return results


def _soft_suppress(boxes: Array, scores: Array, options: Suppression) -> list[int]:
    """Soft non-maximum suppression. Returns the kept boxes, and lowers `scores` in place."""
    pending, kept = np.flatnonzero(scores >= options.score_threshold), list[int]()
    while len(pending) and len(kept) != options.limit:
        kept.append(int(pending[scores[pending].argmax()]))
        pending = pending[pending != kept[-1]]
        overlaps = _overlaps(boxes[kept[-1]], boxes[pending])
        if options.kernel == "gaussian":
            scores[pending] *= np.exp(-(overlaps**2) / options.sigma)
        else:
            lowered = 1 - overlaps if options.kernel == "linear" else 0
            scores[pending] *= np.where(overlaps < options.overlap_threshold, 1, lowered)
        pending = pending[scores[pending] >= options.lowered_score_threshold]
    return kept


def limit_boxes(node: Node, stored_scores: Array, stored: Array, batches: Array) -> list[Array]:
    """BOX_WITH_NMS_LIMIT. An image's boxes are ordered by class, and then best first."""
    options = node.attributes_as(Suppression)
    stored = stored.reshape(len(stored), -1, 4)
    check_boxes(node, stored, bool(np.all(batches >= 0)))
    scores, boxes = map(_reals, node.inputs, (stored_scores, stored))
    selected: Found = []
    for batch in dict.fromkeys(batches.tolist()):
        own, found = np.flatnonzero(batches == batch), Found()
        for label in range(1, scores.shape[1]):
            lowered = scores[own, label]
            found += [(own[n], label) for n in _soft_suppress(boxes[own, label], lowered, options)]
            scores[own, label] = lowered
        best = sorted(found, key=lambda pair: -scores[pair])[: options.limit]
        selected += sorted(best, key=lambda pair: pair[1])
    rows, labels = np.array(selected, np.int32).reshape(-1, 2).T
    kept_scores = encode_real(node.outputs[0], scores[rows, labels])
    return _checked_count(node, [kept_scores, stored[rows, labels], labels, batches[rows]])


def propose(node: Node, *stored: Array) -> list[Array]:
    options = node.attributes_as(Proposals)
    scores, deltas, anchors, sizes = map(decode_real, node.inputs, stored)
    check_boxes(node, anchors)
    if options.channels_first:
        scores, deltas = scores.transpose(TO_NHWC), deltas.transpose(TO_NHWC)
    y, x = np.indices(scores.shape[1:3]) * np.reshape(options.stride, (2, 1, 1))
    grid = (np.stack([x, y, x, y], -1)[:, :, None] + anchors).reshape(-1, 4)

    parts = []
    for image, size in enumerate(sizes):
        ranks = scores[image].ravel()
        boxes = moved_boxes(grid, deltas[image].reshape(-1, 4), size).astype(np.float32)
        candidates = _best_first(ranks)[: options.candidate_limit]
        sides = boxes[candidates, 2:] - boxes[candidates, :2]
        candidates = candidates[np.all((sides >= options.min_size) & (sides > 0), axis=1)]
        kept = _suppress(node, boxes, candidates, options.overlap_threshold, options.limit)
        parts.append((ranks[kept], boxes[kept], np.full(len(kept), image)))
    columns = map(np.concatenate, zip(*parts, strict=True))
    return _checked_count(node, list(map(encode_real, node.outputs, columns)))


def suppress_as_litert(node: Node, corners: Array, scores: Array) -> list[Array]:
    """NON_MAX_SUPPRESSION. A score is lowered only when its box reaches the head of the queue.

    A box that is chosen goes back into the queue, so one with no area may be chosen again.
    """
    options, limit = node.attributes_as(Overlaps), node.outputs[0].size
    first, second = corners[:, :2], corners[:, 2:]
    boxes = np.hstack([np.minimum(first, second), np.maximum(first, second)])
    decay = np.float32(-0.5 / options.sigma if options.sigma > 0 else 0)
    queue = sorted((-scores[n], n, 0) for n in np.flatnonzero(scores > options.score_threshold))
    indexes, kept_scores = np.zeros(limit, np.int32), np.zeros(limit, np.float32)
    count, most = 0, min(limit, len(queue))
    while queue and count < most:
        negated, box, compared = heapq.heappop(queue)
        overlaps = _overlaps(boxes[box], boxes[indexes[compared:count]])[::-1]
        if np.any(overlaps >= options.overlap_threshold):
            continue
        score, compared = -negated, count
        for overlap in overlaps if decay else ():
            score *= np.exp(decay * overlap * overlap)
        if score == -negated:
            indexes[count], kept_scores[count], count = box, score, count + 1
        if score > options.score_threshold:
            heapq.heappush(queue, (-score, box, compared))
    return [*[indexes, kept_scores][: len(node.outputs) - 1], np.array(count, np.int32)]


BODIES: dict[str, Body] = {
    "NON_MAX_SUPPRESSION": suppress_as_litert,
    "TFLITE_DETECTION_POSTPROCESS": detect_as_litert,
    "DETECTION_POSTPROCESSING": detect,
    "BOX_WITH_NMS_LIMIT": limit_boxes,
    "GENERATE_PROPOSALS": propose,
}
