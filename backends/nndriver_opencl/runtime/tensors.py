"""Tensors that stay on the device between runs."""

import math
from typing import Any

import numpy as np
import pyopencl as cl

from nndriver.backend.contract import DeviceTensor
from nndriver.model.types import Array, Shape
from nndriver_opencl.runtime import forking
from nndriver_opencl.runtime.device import driver_errors
from nndriver_opencl.runtime.memory import zeroed_buffer


class OpenCLTensor(DeviceTensor):
    """A buffer of its own. The engine, which asks for it, charges its memory."""

    def __init__(self, queue: cl.CommandQueue, dtype: np.dtype[Any], shape: Shape) -> None:
        self.dtype, self.shape = dtype, shape
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._queue = queue
        with driver_errors():
            self.buffer = zeroed_buffer(queue, self.nbytes)
        forking.keep_in_children(self)

    def read(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        if self.nbytes:
            with driver_errors():
                cl.enqueue_copy(self._queue, array, self.buffer)
        return array

    def write(self, array: Array) -> None:
        if self.nbytes:
            with driver_errors():
                cl.enqueue_copy(self._queue, self.buffer, np.ascontiguousarray(array)).wait()
