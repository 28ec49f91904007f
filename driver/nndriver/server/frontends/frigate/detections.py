"""From a model's outputs to the rows that Frigate expects."""

from collections.abc import Sequence

import numpy as np

from nndriver.decoding import detectors
from nndriver.decoding.boxes import Layout, best_boxes, is_plausible
from nndriver.decoding.values import dequantized
from nndriver.errors import invalid, located, require
from nndriver.interface import TensorInfo
from nndriver.model.types import Array
from nndriver.server.frontends.frigate.messages import ROWS

_MIN_SCORE = 0.4  # As Frigate's own detectors.
_LAYOUTS: dict[str, Layout] = {
    "ssd": detectors.ssd,
    "yologeneric": detectors.yolo,
    "yolox": detectors.yolox,
    "yolonas": detectors.yolonas,
}


def layout_of(model_type: str) -> Layout:
    if model_type not in _LAYOUTS:
        raise invalid(f"model_type must be one of {', '.join(_LAYOUTS)}, not {model_type[:40]!r}")
    return _LAYOUTS[model_type]


def detections(
    layout: Layout, outputs: Sequence[Array], infos: Sequence[TensorInfo], height: int, width: int
) -> Array:
    """The best come first, and unused rows are zero."""
    with np.errstate(all="ignore"), located("for the model_type in Frigate's config"):
        real = [dequantized(array, info) for array, info in zip(outputs, infos, strict=True)]
        found = layout(real, height, width, _MIN_SCORE)
        best = best_boxes(found, _MIN_SCORE, ROWS, by_class=False)
    require(
        is_plausible(best),
        "the model's outputs are not classes and scores: check model_type in Frigate's config",
    )
    rows = np.zeros((ROWS, 6), np.float32)
    boxes = best.boxes[:, [1, 0, 3, 2]].clip(0, 1)
    rows[: len(boxes)] = np.column_stack([best.classes, best.scores.clip(0, 1), boxes])
    return rows
