"""Box selection for SSD detectors. Boxes are rows of (top, left, bottom, right)."""

import numpy as np

from nndriver.graph.ir import Node
from nndriver.model.types import Array
from nndriver.operators.attributes import Detection
from nndriver_reference.codecs import Body

Found = list[tuple[int, int]]
"""Pairs of a box and a class, best first."""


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


def _suppress(boxes: Array, scores: Array, options: Detection, limit: int) -> list[int]:
    candidates = _best_first(scores)[: np.count_nonzero(scores >= options.score_threshold)]
    kept: list[int] = []
    while len(candidates) and len(kept) < limit:
        best, rest = candidates[0], candidates[1:]
        kept.append(int(best))
        candidates = rest[~(_overlaps(boxes[best], boxes[rest]) > options.overlap_threshold)]
    return kept


def _by_class(boxes: Array, scores: Array, options: Detection) -> Found:
    limit = min(options.detections_per_class, options.max_detections)
    found = [
        (box, label)
        for label in range(options.class_count)
        for box in _suppress(boxes, scores[:, label], options, limit)
    ]
    return sorted(found, key=lambda pair: -scores[pair])[: options.max_detections]


def detect(node: Node, encodings: Array, predictions: Array, anchors: Array) -> list[Array]:
    options = node.attributes_as(Detection)
    boxes = _decode_boxes(encodings[0], anchors, options)
    scores = predictions[0, :, -options.class_count :]  # Without the background.
    if options.per_class:
        detections = [[pair] for pair in _by_class(boxes, scores, options)]
    else:
        detections = [
            [(box, label) for label in _best_first(scores[box])[: options.classes_per_detection]]
            for box in _suppress(boxes, scores.max(axis=1), options, options.max_detections)
        ]
    results = [np.zeros(output.shape, np.float32) for output in node.outputs]
    stride = 1 if options.per_class else options.classes_per_detection
    for number, pairs in enumerate(detections):
        for slot, (box, label) in enumerate(pairs, start=number * stride):
            for result, value in zip(
                results, (boxes[box], label, scores[box, label]), strict=False
            ):
                result[0, slot] = value
    results[3][0] = len(detections)
    return results


BODIES: dict[str, Body] = {"TFLITE_DETECTION_POSTPROCESS": detect}
