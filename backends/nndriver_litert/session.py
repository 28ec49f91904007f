"""A file loaded into LiteRT, with its inputs at certain shapes. It takes one run at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from nndriver.budget import Charge
from nndriver.graph.ir import Tensor
from nndriver.model.content import SealedBytes
from nndriver.model.types import Array, Shape
from nndriver_litert.exporter import file_dtype
from nndriver_litert.traits import LiteRTFile


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def blank(tensor: Tensor, value: int = 0) -> Array:
    """An input for a trial run."""
    return np.full(tensor.shape, b"" if tensor.dtype.kind == "O" else value, tensor.dtype)


class Session(ABC):
    """One loaded copy of a file. LiteRT's failures are raised as RuntimeError or ValueError."""

    output_dtypes: list[np.dtype[Any]]
    charge: Charge
    threads: int

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, as new arrays."""


class InterpreterSession(Session):
    """On LiteRT's Python interpreter, which takes any file and has the cheapest calls."""

    def __init__(
        self, file: LiteRTFile, inputs: Sequence[Tensor], threads: int = 1, xnnpack: bool = True
    ) -> None:
        self._interpreter = self._open(
            file,
            num_threads=threads,
            experimental_op_resolver_type=OpResolverType.AUTO
            if xnnpack and file.traits.allows_xnnpack
            else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        # The public methods know only the first subgraph, and add a fifth to a small model's run.
        native = self._native = self._interpreter._interpreter
        subgraph = self._subgraph = file.traits.subgraph
        self._inputs, self._outputs = file.traits.inputs, file.traits.outputs
        if len(self._inputs) != len(inputs):
            raise ValueError(f"the file has {len(self._inputs)} inputs, not {len(inputs)}")
        for index, tensor in zip(self._inputs, inputs, strict=True):
            if self._shape(index) != tensor.shape:
                native.ResizeInputTensor(index, np.array(tensor.shape, np.int32), False, subgraph)
        native.AllocateTensors(subgraph)
        dtypes = [
            file_dtype(tensor) if self._dtype(index) == np.float32 else tensor.dtype
            for index, tensor in zip(self._inputs, inputs, strict=True)
        ]
        # NumPy has two equal types for 64-bit integers, of which LiteRT knows one.
        as_given = all(t.dtype == d and d.itemsize < 8 for t, d in zip(inputs, dtypes, strict=True))
        self._conversions = None if as_given else dtypes
        self.output_dtypes = [*map(self._dtype, self._outputs)]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        native, subgraph = self._native, self._subgraph
        if self._conversions:
            inputs = [*map(_converted, inputs, self._conversions)]
        for position, index in enumerate(self._inputs):
            native.SetTensor(index, inputs[position], subgraph)  # It takes any strides.
        native.Invoke(subgraph)
        try:
            return [*map(native.GetTensor, self._outputs, repeat(subgraph))]
        except ValueError:
            return [*map(self._output, self._outputs)]

    def is_empty(self, index: int) -> bool:
        try:
            return 0 in self._shape(index)
        except ValueError:
            return True

    def _open(self, file: LiteRTFile, **options: Any) -> Any:
        if isinstance(file.content, SealedBytes):
            return Interpreter(model_path=f"/proc/self/fd/{file.content.descriptor}", **options)
        return Interpreter(model_content=file.content, **options)

    def _shape(self, index: int) -> Shape:
        return tuple(self._native.TensorSize(index, self._subgraph).tolist())

    def _dtype(self, index: int) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(self._native.TensorType(index, self._subgraph))
        return dtype

    def _output(self, index: int) -> Array:
        try:
            array: Array = self._native.GetTensor(index, self._subgraph)
        except ValueError:  # LiteRT will not hand out a tensor that has no elements.
            if 0 not in self._shape(index):
                raise
            return np.zeros(self._shape(index), self._dtype(index))
        return array


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.hasobject and not array.ndim:
        # LiteRT copies a scalar's raw bytes, which for a Python object would be its address.
        return np.ndarray((), f"S{len(array.item())}", array.item())
    return np.asarray(array, dtype)
