"""Tensors that stay on the device between runs."""

import math
from typing import Any

import numpy as np
import pyopencl as cl

from nndriver.backend.contract import DeviceTensor
from nndriver.model.types import Array, Shape
from nndriver_opencl.runtime.device import driver_errors


class OpenCLTensor(DeviceTensor):
    def __init__(self, queue: cl.CommandQueue, dtype: np.dtype[Any], shape: Shape) -> None:
        self.dtype, self.shape = dtype, shape
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._queue = queue
        with driver_errors():
            self.buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(self.nbytes, 1))
            # So that a lack of memory shows now, and no earlier owner's bytes ever do.
            zero = np.zeros(1, np.uint8)
            cl.enqueue_fill_buffer(queue, self.buffer, zero, 0, self.buffer.size).wait()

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
