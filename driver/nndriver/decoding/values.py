"""Between the numbers that a tensor stores and the real ones that they stand for."""

from typing import Any

import numpy as np

from nndriver.errors import require
from nndriver.interface import TensorInfo
from nndriver.model.types import Array


def dequantized(
    array: Array, info: TensorInfo, dtype: type[np.floating[Any]] = np.float32
) -> Array:
    require(array.dtype.kind in "fiub", f"the model's outputs are {array.dtype}, not numbers")
    real = array.astype(dtype, copy=False)
    if array.dtype.kind == "f" or not info.scale:
        return real
    return np.asarray((real - info.zero_point) * dtype(info.scale))


def quantized(real: Array, info: TensorInfo) -> Array:
    """In the tensor's type. An integer type with no scale holds the nearest whole numbers."""
    if info.dtype.kind == "f":
        return real.astype(info.dtype, copy=False)
    require(info.dtype.kind in "iu", f"an input of {info.dtype} cannot hold real numbers")
    bounds = np.iinfo(info.dtype)
    steps = np.rint(real / np.float64(info.scale or 1)) + info.zero_point
    return np.asarray(steps.clip(bounds.min, bounds.max), info.dtype)


def sigmoid(logits: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-logits.clip(-80, 80))))


def ranked(scores: Array, count: int) -> Array:
    """The indexes of the highest along the last axis, best first. Of equals, the lower wins."""
    # Negating would wrap integers around.
    reverse = -scores if scores.dtype.kind == "f" else ~scores
    return np.argsort(reverse, kind="stable")[..., :count]
