"""Detectors that give an offset from each of many fixed boxes, as BlazeFace and a bare SSD do."""

from collections.abc import Sequence

import numpy as np

from nndriver.decoding.boxes import Candidates, corners, likely
from nndriver.decoding.values import sigmoid
from nndriver.errors import invalid, require
from nndriver.formats.metadata import Anchors
from nndriver.model.types import Array, shape_text

# MediaPipe's detectors of faces, palms and bodies: each grid's stride, and its anchors in a cell.
_GRIDS = (
    ((4, 1),),
    ((8, 2), (16, 6)),
    ((16, 2), (32, 6)),
    ((8, 2), (16, 2), (32, 6)),
)
_SSD_SCALES = (10.0, 10.0, 5.0, 5.0)


def offsets_and_scores(outputs: Sequence[Array], count: int | None = None) -> list[Array] | None:
    """[1, N, 4 + 2 * keypoints] and [1, N, classes], in whichever order the model has them."""
    if len(outputs) != 2 or any(x.ndim != 3 or len(x) != 1 or not x.size for x in outputs):
        return None
    if outputs[0].shape[1] != outputs[1].shape[1] or count not in (None, outputs[0].shape[1]):
        return None
    offsets, scores = sorted(outputs, key=lambda x: (x.shape[2] != 4, -x.shape[2]))
    is_box = offsets.shape[2] == 4 or (offsets.shape[2] % 2 == 0 and scores.shape[2] == 1)
    return [offsets[0], scores[0]] if is_box and offsets.shape[2] >= 4 else None


def grid_anchors(count: int, height: int, width: int) -> Array | None:
    """The centres of the cells of MediaPipe's grids, if a frame of this size has so many."""
    for grids in _GRIDS:
        sizes = [(-(-height // stride), -(-width // stride), n) for stride, n in grids]
        if sum(rows * columns * n for rows, columns, n in sizes) == count:
            centres = np.concatenate([_centres(*each) for each in sizes])
            return np.hstack([centres, np.ones_like(centres)])
    return None


def _centres(rows: int, columns: int, repeats: int) -> Array:
    cells = np.indices((rows, columns)).reshape(2, -1)[::-1].T
    return np.repeat((cells + 0.5) / [columns, rows], repeats, axis=0)


def listed_anchors(boxes: Array, height: int, width: int, has_logits: bool) -> Anchors:
    """Anchors that all have the size 1 are decoded as MediaPipe does, and others as SSD does."""
    if (boxes[:, 2:] == 1).all():
        return Anchors(boxes, (width, height, width, height), True, False, has_logits)
    return Anchors(boxes, _SSD_SCALES, False, True, has_logits)


def anchored(
    anchors: Anchors, outputs: Sequence[Array], height: int, width: int, min_score: float
) -> Candidates:
    count = len(anchors.boxes)
    if (pair := offsets_and_scores(outputs, count)) is None:
        raise invalid(
            f"{count} anchors need boxes [1, {count}, 4] and scores [1, {count}, classes], "
            f"and the model gives {', '.join(shape_text(each.shape) for each in outputs[:8])}"
        )
    require(all(anchors.scales), "a scale of the anchors is 0")
    offsets, table = pair
    rows, scores, classes = likely(sigmoid(table) if anchors.has_logits else table, min_score)
    pairs = offsets[rows].reshape(len(rows), offsets.shape[1] // 2, 2)
    pairs = pairs if anchors.is_x_first else pairs[..., ::-1]
    centres, extents = anchors.boxes[rows, None, :2], anchors.boxes[rows, None, 2:]
    points = pairs / anchors.scales[:2] * extents + centres
    sizes = pairs[:, 1] / anchors.scales[2:]
    sizes = (np.exp(sizes) if anchors.has_log_sizes else sizes) * extents[:, 0]
    return Candidates(corners(points[:, 0], sizes), scores, classes, True, points[:, 2:])
