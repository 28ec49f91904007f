"""Triton's classification: an output's best classes as strings, in place of its scores."""

import math

import numpy as np

from nndriver.decoding.values import ranked
from nndriver.model.types import Array
from nndriver.server.calls.inference.signature import Port
from nndriver.server.models.named import NamedModel


def top_classes(model: NamedModel, port: Port, scores: Array, count: int) -> Array:
    """Each is "score:index" or "score:index:label", best first. Of equals, the lower index wins."""
    rows = scores.shape[:1] if _has_rows(model, port, scores) else ()
    table = scores.reshape(math.prod(rows), math.prod(scores.shape[len(rows) :]))
    labels = model.labels.get(table.shape[1], {})
    order = ranked(table, count)
    classes = [
        f"{row[index]!s}:{index}{f':{labels[index]}' if index in labels else ''}"
        for row, best in zip(table, order.tolist(), strict=True)
        for index in best
    ]
    encoded = [each.encode(errors="replace") for each in classes]
    return np.array(encoded, object).reshape(*rows, order.shape[1])


def _has_rows(model: NamedModel, port: Port, scores: Array) -> bool:
    if scores.ndim < 2:
        return model.has_batch_axis and scores.size > 1
    if port.extents[:1] == scores.shape[:1] == (1,):
        # Programs rely on one row giving a flat list. Triton's image_client needs the batch axis,
        # but it also needs labels, so the axis comes with those.
        return model.has_batch_axis and scores.size in model.labels
    return True
