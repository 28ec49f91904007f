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
        return self._read(0, self.shape)

    def read_part(self, start: int, length: int) -> Array:
        return self._read(start, (length, *self.shape[1:]))

    def write(self, array: Array) -> None:
        self.write_part(0, array)

    def write_part(self, start: int, array: Array) -> None:
        if array.size:
            source, offset = np.ascontiguousarray(array), self._offset(start)
            with driver_errors():
                cl.enqueue_copy(self._queue, self.buffer, source, dst_offset=offset).wait()

    def _read(self, start: int, shape: Shape) -> Array:
        array = np.empty(shape, self.dtype)
        if array.size:
            with driver_errors():
                cl.enqueue_copy(self._queue, array, self.buffer, src_offset=self._offset(start))
        return array

    def _offset(self, start: int) -> int:
        return start * math.prod(self.shape[1:]) * self.dtype.itemsize
