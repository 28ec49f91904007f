"""A file loaded into LiteRT, with its inputs at certain shapes. It takes one run at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from nndriver.budget import Charge
from nndriver.graph.ir import Tensor
from nndriver.model.content import SealedBytes
from nndriver.model.types import Array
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
        details = self._interpreter.get_input_details()
        if len(details) != len(inputs):
            raise ValueError(f"the file has {len(details)} inputs, not {len(inputs)}")
        for detail, tensor in zip(details, inputs, strict=True):
            if tuple(detail["shape"]) != tensor.shape:
                self._interpreter.resize_tensor_input(detail["index"], tensor.shape)
        self._interpreter.allocate_tensors()
        self._inputs = [detail["index"] for detail in details]
        dtypes = [
            file_dtype(t) if d["dtype"] == np.float32 else t.dtype
            for d, t in zip(details, inputs, strict=True)
        ]
        # NumPy has two equal types for 64-bit integers, of which LiteRT knows one.
        as_given = all(t.dtype == d and d.itemsize < 8 for t, d in zip(inputs, dtypes, strict=True))
        self._conversions = None if as_given else dtypes
        details = self._interpreter.get_output_details()
        self._outputs = [detail["index"] for detail in details]
        self.output_dtypes = [np.dtype(detail["dtype"]) for detail in details]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        # The public methods only forward to these, and add a fifth to a small model's run.
        native = self._interpreter._interpreter
        if self._conversions:
            inputs = [*map(_converted, inputs, self._conversions)]
        for position, index in enumerate(self._inputs):
            native.SetTensor(index, inputs[position])  # It takes any strides.
        native.Invoke()
        try:
            return [*map(native.GetTensor, self._outputs)]
        except ValueError:
            return [*map(self._output, range(len(self._outputs)))]

    def _open(self, file: LiteRTFile, **options: Any) -> Any:
        if isinstance(file.content, SealedBytes):
            return Interpreter(model_path=f"/proc/self/fd/{file.content.descriptor}", **options)
        return Interpreter(model_content=file.content, **options)

    def _output(self, position: int) -> Array:
        try:
            array: Array = self._interpreter.get_tensor(self._outputs[position])
        except ValueError:  # LiteRT will not hand out a tensor that has no elements.
            detail = self._interpreter.get_output_details()[position]
            if 0 not in detail["shape"]:
                raise
            return np.zeros(detail["shape"], detail["dtype"])
        return array


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.hasobject and not array.ndim:
        # LiteRT copies a scalar's raw bytes, which for a Python object would be its address.
        return np.ndarray((), f"S{len(array.item())}", array.item())
    return np.asarray(array, dtype)
