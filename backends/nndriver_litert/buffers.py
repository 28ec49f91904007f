"""The host memory that LiteRT's C API reads a run's inputs from, and writes its outputs to."""

import math
from contextlib import ExitStack
from ctypes import byref, c_size_t, c_void_p
from functools import cached_property

import numpy as np

from nndriver.model.types import Array, Shape
from nndriver_litert import c_api

_ELEMENT_TYPES = {
    **{1: "float32", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16", 9: "int8"},
    **{10: "float16", 16: "uint32", 17: "uint16"},
}
_ALIGNMENT = 64
_LEAST_UNCOPIED_BYTES = 2**17
"""A smaller tensor is copied in less time than it takes to tell LiteRT of another address."""


class _Memory(np.ndarray):
    """Holds one aligned tensor, and room after it, since XNNPACK reads a little past the end."""

    address: int


class Port:
    """An input or output of a signature, at one shape.

    A large output is written straight into a new array, and such an array is read where it lies if
    it comes back as an input. So a decoder's caches are not copied between its steps.
    """

    def __init__(self, owner: ExitStack, kind: c_api.TensorType, shape: Shape) -> None:
        if kind.element_type not in _ELEMENT_TYPES or len(shape) > c_api.MAX_RANK:
            raise RuntimeError("it has an unusual type or rank")
        kind.layout = c_api.Layout(len(shape), 0, shape)
        self._owner, self._kind, self.shape = owner, byref(kind), shape
        self.dtype = np.dtype(_ELEMENT_TYPES[kind.element_type])
        self._size = math.prod(shape) * self.dtype.itemsize
        self.is_copied = self._size < _LEAST_UNCOPIED_BYTES
        self._create, self._destroy = map(
            c_api.function, ("CreateTensorBufferFromHostMemory", "DestroyTensorBuffer")
        )

    def source(self, value: Array | int, run: ExitStack) -> c_void_p:
        """LiteRT's handle for an input, which is good until `run` closes."""
        if (
            isinstance(value, np.ndarray)
            and type(memory := value.base) is _Memory
            and len(memory) - 2 * _ALIGNMENT == value.nbytes == self._size
            and value.flags.c_contiguous
            and value.dtype == self.dtype
        ):
            return self._handle(memory, run)
        array, handle = self.buffer(run)
        array[...] = value
        return handle

    def buffer(self, run: ExitStack) -> tuple[Array, c_void_p]:
        """An array for the tensor and its handle. If it `is_copied`, the next run gets the same."""
        return self._own if self.is_copied else self._new(run)

    @cached_property
    def _own(self) -> tuple[Array, c_void_p]:
        return self._new(self._owner)

    def _new(self, owner: ExitStack) -> tuple[Array, c_void_p]:
        memory = _Memory(self._size + 2 * _ALIGNMENT, np.uint8)
        start = memory.__array_interface__["data"][0]
        memory.address = start + -start % _ALIGNMENT
        array = np.ndarray(self.shape, self.dtype, memory, memory.address - start)
        return array, self._handle(memory, owner)

    def _handle(self, memory: _Memory, owner: ExitStack) -> c_void_p:
        place, handle = (c_void_p(memory.address), c_size_t(self._size)), c_void_p()
        if status := self._create(self._kind, *place, None, byref(handle)):
            raise RuntimeError(f"LiteRT takes no buffer for a tensor: status {status}")
        owner.callback(len, memory)  # It must live as long as the handle.
        owner.callback(self._destroy, handle)
        return handle
