"""The tensors of one subgraph, as an interpreter shows them to a script."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nndriver.engine.inputs import as_array
from nndriver.errors import DriverError
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.reader import NotModelled, TfliteFile, integers, plain_type, text
from nndriver.interpreter.errors import runtime_error, value_error
from nndriver.model.types import UNKNOWN, Array, Shape, fits, shape_text

Details = dict[str, Any]

_LEAST_BORROWED_BYTES = 2**16


class Tensors:
    """The shapes of one subgraph's tensors, and the arrays of its inputs and outputs."""

    def __init__(self, file: TfliteFile, subgraph: int, results: tuple[int, ...]) -> None:
        """`results` are the tensors that a run gives: the outputs, and any that are preserved."""
        self._file, self.results = file, results
        source = file.subgraph(subgraph)
        self._tables, self.operators = source.tensors or [], source.operators or []
        self.inputs, self.outputs = integers(source.inputs), integers(source.outputs)
        self.shapes = [integers(table.shape) for table in self._tables]
        self.buffers: dict[int, Array] = {}
        """The arrays of the inputs and results, by tensor index. Empty until they are allocated."""
        self._borrowed: set[int] = set()
        """Buffers that the caller of a signature has too. Copies of caches would slow each step."""
        self._kept: dict[int, Array] = {}
        """The inputs from before a resize. Those whose shape is the same keep their values."""

    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(self.shapes[index] for index in self.inputs)

    def details(self, index: int) -> Details:
        table = self._table(index)
        parameters = table.quantization
        has_scales = parameters is not None and parameters.scale is not None
        scales = np.array(parameters.scale if has_scales else (), np.float32)
        zero_points = np.array(integers(parameters.zeroPoint) if has_scales else (), np.int32)
        is_single = len(scales) == len(zero_points) == 1
        return {
            "name": text(table.name),
            "index": index,
            "shape": np.array(self.shapes[index], np.int32),
            "shape_signature": np.array(
                integers(table.shapeSignature) or self.shapes[index], np.int32
            ),
            "dtype": self._scalar_type(index),
            "quantization": (float(scales[0]), int(zero_points[0])) if is_single else (0.0, 0),
            "quantization_parameters": {
                "scales": scales,
                "zero_points": zero_points,
                "quantized_dimension": parameters.quantizedDimension if has_scales else 0,
                "block_size": 0,
            },
            "sparsity_parameters": _sparsity_details(table.sparsity) if table.sparsity else {},
        }

    def operator_details(self, index: int) -> Details:
        if not 0 <= index < len(self.operators):
            raise value_error(f"Invalid node index {index}: there are {len(self.operators)}")
        operator = self.operators[index]
        inputs, outputs = integers(operator.inputs), integers(operator.outputs)
        return {
            "index": index,
            "op_name": self._file.operator_name(operator).removeprefix("custom:"),
            "inputs": np.array(inputs, np.int32),
            "outputs": np.array(outputs, np.int32),
            "operand_types": [self._scalar_type(each) for each in inputs if each != -1],
            "result_types": [self._scalar_type(each) for each in outputs if each != -1],
        }

    def dtype(self, index: int) -> np.dtype[Any]:
        return plain_type(self._table(index)).dtype

    def resize(self, index: int, shape: Shape, strict: bool) -> None:
        """As in LiteRT, a computed tensor takes any shape, until allocation works out its own."""
        table = self._table(index)
        if shape == self.shapes[index]:
            return
        if index not in self.inputs and self._file.stored_bytes(table):
            raise runtime_error(f"tensor {index} is a constant, and cannot be resized")
        free = integers(table.shapeSignature) or self.shapes[index]
        if UNKNOWN in shape or (strict and not fits(shape, free)):
            raise runtime_error(
                f"tensor {index} is {shape_text(free)}, and cannot become {list(shape)}"
            )
        self.shapes[index] = shape
        self._kept |= {each: self.own_view(each) for each in self.buffers.keys() & self.inputs}
        self.buffers, self._borrowed = {}, set()

    def allocate(self) -> None:
        for index in (*self.inputs, *self.results):
            dtype, shape = self.dtype(index), self.shapes[index]
            self.buffers[index] = (
                np.full(shape, b"", dtype) if dtype.hasobject else np.zeros(shape, dtype)
            )
        self.buffers |= {at: x for at, x in self._kept.items() if x.shape == self.shapes[at]}
        self._kept = {}

    def view(self, index: int) -> Array:
        if index in self.buffers:
            return self.buffers[index]
        table = self._table(index)
        if index in self.inputs + self.results:
            raise value_error(f"tensor {index} is unallocated; call allocate_tensors() first")
        if not self._file.has_value(table):
            raise value_error(
                f"tensor {index} is intermediate. With experimental_preserve_all_tensors=True, "
                "those that the main subgraph or a signature computes can be read"
            )
        return self._file.constant(table).value()

    def own_view(self, index: int) -> Array:
        """One that may be written without changing any other array."""
        if index in self._borrowed:
            self.buffers[index] = self.buffers[index].copy()
            self._borrowed.remove(index)
        return self.view(index)

    def hand_out(self, index: int) -> Array:
        """An output that the caller may keep."""
        buffer = self.view(index)
        is_new = index in self.outputs and index not in self._borrowed
        if not is_new or buffer.nbytes < _LEAST_BORROWED_BYTES:
            return buffer.copy()
        self._borrowed.add(index)
        return buffer

    def fit(self, values: Mapping[int, ArrayLike]) -> bool:
        """Whether they are all arrays of numbers, with their tensors' present types and shapes."""
        buffers = self.buffers
        for index, value in values.items():
            if type(value) is not np.ndarray or (buffer := buffers.get(index)) is None:
                return False
            if (
                value.shape != buffer.shape
                or value.dtype != buffer.dtype
                or value.dtype.kind in "bO"
            ):
                return False
        return bool(buffers)

    def write(self, index: int, value: ArrayLike, may_borrow: bool = False) -> None:
        if index not in self.inputs and index not in self.outputs:
            raise value_error(f"Cannot set tensor: {index} is not an input of the model")
        buffer = self.view(index)
        try:
            array = as_array(np.asarray(value), buffer.dtype)
        except DriverError as error:
            raise value_error(f"Cannot set tensor {index}: {error}") from None
        if array.shape != buffer.shape:
            wanted, found = shape_text(buffer.shape), shape_text(array.shape)
            raise value_error(
                f"Cannot set tensor {index}: Dimension mismatch: it is {wanted}, not {found}"
            )
        self.store(index, array, may_borrow)

    def store(self, index: int, array: Any, may_borrow: bool = False) -> None:
        """Like `write`, for an array that is known to fit."""
        if may_borrow and array.nbytes >= _LEAST_BORROWED_BYTES:
            self.buffers[index] = array
            self._borrowed.add(index)
        else:
            np.copyto(self.own_view(index), array)

    def keep(self, results: list[Array]) -> None:
        for index, array in zip(self.results, results, strict=True):
            self.buffers[index], self.shapes[index] = array, array.shape
        self._borrowed.difference_update(self.outputs)

    def _table(self, index: int) -> Any:
        if not 0 <= index < len(self._tables):
            raise value_error(f"Invalid tensor index {index}: there are {len(self._tables)}")
        return self._tables[index]

    def _scalar_type(self, index: int) -> type:
        try:
            dtype = self.dtype(index)
        except NotModelled:  # Resources and variants.
            return np.object_
        kind: type = np.bytes_ if dtype.kind == "O" else dtype.type
        return kind


def _sparsity_details(sparsity: Any) -> Details:
    def vector(values: Any) -> Array:
        return np.array(integers(values), np.int32)

    def level(table: Any) -> Details:
        if table.format == schema.DimensionType.DENSE:
            return {"format": table.format, "dense_size": table.denseSize}
        segments, indices = vector(table.arraySegments.values), vector(table.arrayIndices.values)
        return {"format": table.format, "array_segments": segments, "array_indices": indices}

    blocks = {} if sparsity.blockMap is None else {"block_map": vector(sparsity.blockMap)}
    levels = [*map(level, sparsity.dimMetadata or ())]
    return {"traversal_order": vector(sparsity.traversalOrder), **blocks, "dim_metadata": levels}
