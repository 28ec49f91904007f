"""Tensors that may be on the host or on a device."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nndriver.backend.contract import Backend, DeviceTensor
from nndriver.model.types import Array, Shape, is_known

Resident = Array | DeviceTensor

Room = Callable[[int, Shape], DeviceTensor | None]
"""Given an output's position and shape, where a run should write it. None is a new array."""

InPlace = Callable[[Sequence[Resident], Collection[int]], Mapping[int, DeviceTensor | None]]
"""Takes the place of `Room` for a run's last workload, if that can update variables in place.

Nothing else can then fail, so it may give a variable's own tensor as a target. It is given all the
run's outputs, and the positions of those still to come, which have only their types and shapes.
"""

DEVICE_VARIABLE_BYTES = 2**16
"""A smaller variable costs more in copies of its own than in travelling with the other tensors."""


def stays_on_device(dtype: np.dtype[Any], shape: Shape | None) -> bool:
    """Whether a stream keeps a variable of this size on the device."""
    return is_known(shape) and math.prod(shape) * dtype.itemsize >= DEVICE_VARIABLE_BYTES


def on_host(tensor: Resident) -> Array:
    return tensor.read() if isinstance(tensor, DeviceTensor) else tensor


def has_own_memory(backend: Backend) -> bool:
    """Whether it overrides `device_tensor`, or stands in for a backend that does."""
    return getattr(backend.device_tensor, "__func__", None) is not Backend.device_tensor


def device_tensor(
    backends: Iterable[Backend], dtype: np.dtype[Any], shape: Shape
) -> DeviceTensor | None:
    """On the first backend that has memory of its own."""
    if dtype.hasobject:
        return None
    return next(filter(None, (each.device_tensor(dtype, shape) for each in backends)), None)
