"""Tells what kind of model gave some outputs, from their shapes and values and from its labels."""

from collections.abc import Sequence

import numpy as np

from nndriver.decoding.anchors import offsets_and_scores
from nndriver.decoding.detectors import ANCHORS_PER_CELL, END_TO_END_SHAPE, cell_count
from nndriver.formats.model import Model
from nndriver.model.types import Array
from nndriver.tools.inputs.pixels import View
from nndriver.tools.inputs.samples import Sample
from nndriver.tools.results.classes import score_vectors
from nndriver.tools.results.kind import Kind
from nndriver.tools.results.landmarks import listed_points, scored_points
from nndriver.tools.results.masks import pixel_map
from nndriver.tools.results.result import Reading, is_within

_LEAST_ANCHORS = 32
_COARSEST_MASK = 16  # Pixels of the frame for each of a mask's. A coarser map is features.
_KEEPS_RANGE = ("RESHAPE", "SQUEEZE", "QUANTIZE", "DEQUANTIZE", "CONCATENATION", "RESIZE_BILINEAR")


def possible_kinds(outputs: Sequence[Array], sample: Sample, reading: Reading) -> list[Kind]:
    """One if it is clear, several if it is not, and none for outputs of no known form."""
    vectors, view = score_vectors(outputs, sample), sample.view
    if view and (kinds := _detectors(outputs, view, reading)):
        return kinds
    if view and scored_points(outputs, view) is not None:
        return [Kind.LANDMARKS]
    if view and (points := listed_points(outputs, view)) is not None:
        position, first = next((at, x) for at, x in vectors.items() if len(x) >= points.size)
        # Logits and embeddings centre on 0, and a model of landmarks also says if there are any.
        is_in_frame = is_within(points[:, :2].mean(axis=0), 0.1, 0.9)
        has_presence = any(each.size == 1 for each in outputs)
        if not _are_scores(first, reading, bool(reading.squashed and reading.squashed[position])):
            if has_presence and is_in_frame:
                return [Kind.LANDMARKS]
            if has_presence or (is_in_frame and is_within(points[:, :2], -0.25, 1.25)):
                return [Kind.LANDMARKS, Kind.CLASSES]
    if view and (kinds := _maps(outputs[0], view, reading)):
        return kinds
    is_sound = sample.time is not None and view is None
    if is_sound and outputs[0].shape == sample.arrays[0].shape:
        is_mask = reading.are_probabilities(0, outputs[0])
        return [Kind.ANOMALY] if len(outputs) == 1 and not is_mask else []
    # With an input of no known meaning, a sigmoid is as likely to make a mask.
    are_scores = any(_are_scores(x, reading, is_squashed=False) for x in vectors.values())
    return [Kind.CLASSES] if are_scores or (vectors and (view or is_sound)) else []


def _detectors(outputs: Sequence[Array], view: View, reading: Reading) -> list[Kind]:
    shapes, cells = [each.shape for each in outputs], cell_count(*view.frame[::-1])
    if reading.anchors is not None or reading.metadata.anchors:
        return [Kind.ANCHORS]
    match sorted(shapes, key=len):
        case [(1,), (1, rows), (1, same), (1, boxes, 4)] if rows == same == boxes:
            return [Kind.SSD]
        case [(1, _, columns)] if shapes[0][1] == cells and columns > 5:
            return [Kind.YOLO, Kind.YOLOX]
        case [(1, *table)] if len(table) == 2 and min(table) >= 5:
            is_yolo = {cells, ANCHORS_PER_CELL * cells} & {*table} or (*table,) == END_TO_END_SHAPE
            return [Kind.YOLO] if is_yolo and pixel_map(outputs[0], view) is None else []
        case [(rows, 7)] if rows != 1:
            return [Kind.YOLONAS]
    if len(shapes) > 1 and (1, cells, 64) in shapes:
        return [Kind.YOLO]
    pair = offsets_and_scores(outputs)
    return [Kind.ANCHORS] if pair and len(pair[0]) >= _LEAST_ANCHORS else []


def _maps(output: Array, view: View, reading: Reading) -> list[Kind]:
    values = pixel_map(output, view)
    if values is None or values.shape[1] * _COARSEST_MASK < view.frame[0]:
        return []
    channels = values.shape[2]
    if channels == 1 and (reading.label_sets or is_within(values, 0, 1)):
        return [Kind.MASK]
    if channels == 1 and values.dtype.kind != "f" and values.dtype.itemsize > 1:
        return [Kind.MASK]
    if channels not in (1, 3) or reading.labels(channels) or is_within(values.sum(2), 0.95, 1.05):
        return [Kind.MASK]
    return [Kind.MASK, Kind.IMAGE]


def _are_scores(vector: Array, reading: Reading, is_squashed: bool) -> bool:
    if reading.labels(len(vector)) or is_squashed:
        return True
    return (
        len(vector) > 1 and is_within(vector, 0, 1) and bool(np.isclose(vector.sum(), 1, 0, 0.02))
    )


def squashed_outputs(model: Model) -> list[bool]:
    """For each output, whether a sigmoid or a softmax makes it."""
    squashed: set[int] = set()
    for each in model.main.operations:
        passes_on = each.type in _KEEPS_RANGE and each.inputs[0] in squashed
        if passes_on or each.type in ("LOGISTIC", "SOFTMAX"):
            squashed.update(each.outputs)
    return [index in squashed for index in model.outputs]
