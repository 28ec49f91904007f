"""Writes graph tensors and LiteRT operators into a .tflite file."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.writer import TfliteWriter
from nndriver.graph.builder import constant
from nndriver.graph.ir import OMITTED, Graph, Node, Quantization, Tensor
from nndriver.model.narrow import Encoding
from nndriver.model.subgraph import bytes_of
from nndriver.model.types import Array, Shape
from nndriver_litert.aliasing import protect_shared_tensors
from nndriver_litert.traits import FileTraits, LiteRTFile


class Unsupported(Exception):
    """Why LiteRT cannot compute a node as the driver defines it."""


Translator = Callable[["Exporter", Node], Tensor | list[Tensor]]
"""Emits the node's operators, and gives a tensor with the elements of each output, in any shape."""

REAL = constant(0, np.float32)
_MAX_TRANSPOSED_RANK = 6  # Above it, the kernel may abort the process.


def file_dtype(tensor: Tensor) -> np.dtype[Any]:
    """LiteRT's CPU kernels have no float16, so such tensors are float32 in the file."""
    return REAL.dtype if tensor.is_float and tensor.dtype.itemsize == 2 else tensor.dtype


def ints(values: Any) -> Tensor:
    return constant(values, np.int32)


class Exporter:
    """Writes one graph as a .tflite file. Translators call its methods to emit operators."""

    def __init__(self) -> None:
        self._writer = TfliteWriter()
        self._indexes: dict[Tensor, int] = {OMITTED: -1}
        self.has_only_constants = False
        """Such a file runs without XNNPACK."""

    def write(self, graph: Graph, translators: dict[str, Translator]) -> LiteRTFile:
        inputs = [self._index(tensor) for tensor in graph.inputs]
        self.has_only_constants = not inputs
        for node in graph.nodes:
            made = translators[node.op](self, node)
            for result, output in zip(
                made if isinstance(made, list) else [made], node.outputs, strict=True
            ):
                is_fresh = result.data is None and result not in node.inputs
                is_alike = (result.shape, result.quantization) == (
                    output.shape,
                    output.quantization,
                )
                if not (is_fresh and is_alike):
                    result = self.op("RESHAPE", [result, ints(output.shape)], output)
                self._indexes[output] = self._index(result)
        self._writer.set_boundary(inputs, [self._index(tensor) for tensor in graph.outputs])
        protect_shared_tensors(self._writer)
        return LiteRTFile(self._writer.to_content(), FileTraits(self._writer.root).of(0))

    def op(
        self,
        name: str,
        inputs: Sequence[Tensor],
        like: Tensor,
        shape: Shape | None = None,
        table: str | None = None,
        **options: Any,
    ) -> Tensor:
        """An operator whose output has the type of `like`, and by default its shape."""
        output = replace(like, shape=like.shape if shape is None else shape, data=None)
        indexes = [self._index(tensor) for tensor in inputs]
        self._writer.operator(name, indexes, [self._index(output)], table, **options)
        return output

    def op_with_outputs(
        self,
        name: str,
        inputs: Sequence[Tensor],
        likes: Sequence[Tensor],
        custom_options: bytes = b"",
    ) -> list[Tensor]:
        outputs = [replace(like, data=None) for like in likes]
        table = self._writer.operator(
            name, [*map(self._index, inputs)], [*map(self._index, outputs)]
        )
        table.customOptions = np.frombuffer(custom_options, np.uint8) if custom_options else None
        return outputs

    def variable(self, data: Tensor) -> Tensor:
        """A copy that an operator may update in place. RESHAPE's might share memory."""
        copy = self.op("TILE", [data, ints([1] * len(data.shape))], data)
        self._writer.subgraph.tensors[self._index(copy)].isVariable = True
        return copy

    def set_intermediates(self, tensors: Sequence[Tensor]) -> None:
        """Of the latest operator."""
        self._writer.subgraph.operators[-1].intermediates = [*map(self._index, tensors)]

    def reshape(self, data: Tensor, shape: Shape) -> Tensor:
        if data.shape == shape:
            return data
        if data.data is not None:
            return replace(data, shape=shape, data=data.data.reshape(shape))
        return self.op("RESHAPE", [data, ints(shape)], data, shape)

    def narrow_matrix(self, encoding: Encoding, depth: int, rows: Array, scales: Array) -> Tensor:
        """Symmetric weights, with a scale for each row or, in float16, for each block of a row."""
        matrix, blocks = Tensor(np.dtype(np.int8), (len(rows), depth)), scales.shape[1]
        if blocks == 1:
            zeros = np.zeros(len(rows), np.int64)
            quantization = schema.QuantizationParametersT(
                scale=np.float32(scales[:, 0]), zeroPoint=zeros
            )
        else:
            details = schema.BlockwiseQuantizationT(
                self._writer.constant(scales), -1, depth // blocks
            )
            kind = schema.QuantizationDetails.BlockwiseQuantization
            quantization = schema.QuantizationParametersT(detailsType=kind, details=details)
        kind = getattr(schema.TensorType, encoding.name)
        table = schema.TensorT(
            shape=matrix.shape, type=kind, name="weights", quantization=quantization
        )
        self._indexes[matrix] = self._writer.adopt_tensor(table, bytes_of(rows))
        return matrix

    def relabelled(self, data: Tensor, like: Tensor) -> Tensor:
        """The same stored values, with another quantization."""
        if data.data is not None:
            return replace(like, data=data.data)
        return self.op("RESHAPE", [data, ints(data.shape)], like)

    def transpose(self, data: Tensor, order: Sequence[int]) -> Tensor:
        shape = tuple(data.shape[axis] for axis in order)
        if len(order) <= _MAX_TRANSPOSED_RANK:
            return self.op("TRANSPOSE", [data, ints(order)], data, shape)
        extents = data.shape
        for placed, axis in enumerate(order):  # Each axis in turn passes those that are left.
            passed = math.prod(extents[other] for other in order[placed:] if other < axis)
            if passed > 1 and extents[axis] > 1:
                view = (math.prod(shape[:placed]), passed, extents[axis])
                view_of_data = self.reshape(data, (*view, data.size // math.prod(view)))
                data = self.transpose(view_of_data, (0, 2, 1, 3))
        return self.reshape(data, shape)

    def between(self, data: Tensor, low: float, high: float) -> Tensor:
        """Clamps the tensor's stored values to these bounds."""
        flat = self.reshape(data, (data.size,))
        for name, bound in (("MAXIMUM", low), ("MINIMUM", high)):
            if math.isfinite(bound):
                limit = replace(flat, shape=(), data=np.array(bound, file_dtype(flat)))
                flat = self.op(name, [flat, limit], flat)
        return self.reshape(flat, data.shape)

    def rounded_to_half(self, data: Tensor) -> Tensor:
        half = Tensor(np.dtype(np.float16), data.shape)
        self._indexes[half] = self._writer.tensor(half.shape, half.dtype)
        self._writer.operator("CAST", [self._index(data)], [self._indexes[half]])
        return self.op("CAST", [half], REAL, data.shape)

    def real(self, data: Tensor) -> Tensor:
        if data.quantization is None:
            return data
        if data.dtype != np.int32:
            return self.op("DEQUANTIZE", [data], REAL, data.shape)
        stored = self.op("CAST", [data], REAL, data.shape)  # A widened uint16.
        return self._with_number(
            "MUL", self._with_number("SUB", stored, data.zero_point), data.scale
        )

    def _with_number(self, name: str, data: Tensor, number: float) -> Tensor:
        flat = self.reshape(data, (data.size,))
        result = self.op(name, [flat, constant(number, np.float32)], flat, None, name.title())
        return self.reshape(result, data.shape)

    def converted(self, data: Tensor, like: Tensor) -> Tensor:
        """The same real values, in the type and quantization of another tensor."""
        if like.quantization is None or (data.dtype, data.quantization) == (
            like.dtype,
            like.quantization,
        ):
            return data
        if like.dtype == np.int32:  # A widened uint16. The cast truncates, so a half is added.
            steps = self._with_number("DIV", self.real(data), like.scale)
            stored = self._with_number("ADD", steps, like.zero_point + 0.5)
            return self.op("CAST", [self.between(stored, 0, 2**16 - 1)], like, data.shape)
        # XNNPACK's own conversion is coarse, and fails for scales that are far apart.
        if data.quantization is not None and data.scale != like.scale:
            data = self.real(data)
        if data.is_float:  # LiteRT's own kernel wraps from 2^31 steps on.
            low, high = ((end - like.zero_point) * like.scale for end in (-(2**15), 2**15))
            data = self.between(data, low, high)
        return self.op("QUANTIZE", [data], like, data.shape)

    def with_signedness(self, data: Tensor, dtype: type[np.integer[Any]]) -> Tensor:
        """An 8-bit tensor as the other 8-bit type, which changes no real value."""
        if data.dtype == dtype:
            return data
        offset = 128 if dtype is np.uint8 else -128
        like = Tensor(
            np.dtype(dtype), data.shape, Quantization((data.scale,), data.zero_point + offset)
        )
        if data.data is None:
            return self.converted(data, like)
        return replace(like, data=(data.data.astype(np.int16) + offset).astype(dtype))

    def _index(self, tensor: Tensor) -> int:
        if tensor not in self._indexes:
            quantization = tensor.quantization or Quantization(())
            self._indexes[tensor] = self._writer.tensor(
                tensor.shape,
                file_dtype(tensor),
                data=tensor.data,
                scales=quantization.scales,
                zero_point=quantization.zero_point,
                axis=quantization.axis or 0,
            )
        return self._indexes[tensor]
