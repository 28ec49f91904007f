"""Tensors that may be on the host or on a device."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nndriver.backend.contract import Backend, DeviceTensor
from nndriver.model.types import Array, Shape

Resident = Array | DeviceTensor

Room = Callable[[int, Shape], DeviceTensor | None]
"""Given an output's position and shape, where a run should write it. None is a new array."""


def on_host(tensor: Resident) -> Array:
    return tensor.read() if isinstance(tensor, DeviceTensor) else tensor


def device_tensor(
    backends: Iterable[Backend], dtype: np.dtype[Any], shape: Shape
) -> DeviceTensor | None:
    """On the first backend that has memory of its own."""
    if dtype.hasobject:
        return None
    return next(filter(None, (each.device_tensor(dtype, shape) for each in backends)), None)
