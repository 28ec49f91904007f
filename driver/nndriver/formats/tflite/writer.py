"""Writes a .tflite file, through LiteRT's schema."""

import copy
import struct
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from numpy.typing import DTypeLike

from nndriver.formats.tflite import schema
from nndriver.model.content import Content, join_content
from nndriver.model.subgraph import bytes_of
from nndriver.model.types import Array

LARGE_FILE_BYTES = 2**24
"""Smaller files stay `bytes`: a model may need hundreds, and sealed memory takes descriptors."""

_LAST_DEPRECATED_CODE = 127
_LEAST_APPENDED_BYTES = 256
_BUFFER_OFFSET_FIELD = 6
_PADDING = memoryview(bytes(64))  # It aligns buffers, and XNNPACK may read a little past the last.


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    def Pack(self, builder: Any) -> Any:
        """LiteRT's kernels want 16-byte alignment, which the generated class does not give."""
        if self.data is not None:
            builder.Prep(16, self.data.size)
        return super().Pack(builder)


def _flatbuffer(root: Any) -> bytearray:
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
    return bytearray(builder.Output())


class TfliteWriter:
    """Builds a .tflite file. Tensors and operators are added to the latest subgraph."""

    def __init__(self) -> None:
        self.root = schema.ModelT()
        self.root.version = 3
        self.root.operatorCodes = []
        self.root.buffers = [schema.BufferT()]
        self.root.subgraphs = []
        self._codes: dict[tuple[str, int], int] = {}
        self.begin_subgraph()

    def begin_subgraph(self) -> None:
        self.subgraph = schema.SubGraphT()
        self.subgraph.tensors, self.subgraph.operators = [], []
        self.root.subgraphs.append(self.subgraph)

    def tensor(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = np.float32,
        *,
        name: str = "",
        data: Array | None = None,
        scales: Sequence[float] = (),
        zero_point: int = 0,
        axis: int = 0,
        variable: bool = False,
    ) -> int:
        """Adds a tensor and returns its index. An extent of -1 can be resized."""
        tensor = schema.TensorT()
        tensor.name = name or f"tensor_{len(self.subgraph.tensors)}"
        tensor.type = getattr(
            schema.TensorType, np.dtype(dtype).name.upper().replace("OBJECT", "STRING")
        )
        tensor.shape = [abs(extent) for extent in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        if len(scales):
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = list(scales)
            tensor.quantization.zeroPoint = [zero_point] * len(scales)
            tensor.quantization.quantizedDimension = axis
        tensor.isVariable = variable
        return self.adopt_tensor(tensor, b"" if data is None else bytes_of(np.asarray(data, dtype)))

    def adopt_tensor(self, tensor: Any, data: bytes | memoryview) -> int:
        """Adds a TensorT and returns its index. The data is copied when the file is written."""
        tensor.buffer = 0
        if data:
            buffer = _AlignedBuffer()
            buffer.data = np.frombuffer(data, np.uint8)
            tensor.buffer = len(self.root.buffers)
            self.root.buffers.append(buffer)
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def constant(self, data: Array, **details: Any) -> int:
        return self.tensor(data.shape, data.dtype, data=data, **details)

    def operator(
        self,
        name: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        table: str | None = None,
        version: int = 1,
        **options: Any,
    ) -> Any:
        """`options` are fields of the schema's `<table>Options`. A custom name starts "custom:"."""
        operator = schema.OperatorT()
        operator.opcodeIndex = self._code(name, version)
        operator.inputs, operator.outputs = list(inputs), list(outputs)
        if table is not None and hasattr(schema.BuiltinOptions2, f"{table}Options"):
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{table}Options")
            operator.builtinOptions2 = getattr(schema, f"{table}OptionsT")(**options)
        elif table is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**options)
        self.subgraph.operators.append(operator)
        return operator

    def adopt_operator(self, operator: Any, code: Any) -> None:
        operator.opcodeIndex = len(self.root.operatorCodes)
        self.root.operatorCodes.append(code)
        self.subgraph.operators.append(operator)

    def set_boundary(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self.subgraph.inputs, self.subgraph.outputs = list(inputs), list(outputs)

    def to_bytes(self) -> bytes:
        """One flatbuffer, which cannot pass 2 GiB."""
        return bytes(_flatbuffer(self.root))

    def to_content(self) -> Content:
        """A large file has its weights after the flatbuffer, copied once into sealed memory."""
        appended = {
            index: each.data
            for index, each in enumerate(self.root.buffers)
            if each.data is not None and len(each.data) >= _LEAST_APPENDED_BYTES
        }
        if sum(map(len, appended.values())) < LARGE_FILE_BYTES:
            return self.to_bytes()
        root = copy.copy(self.root)
        root.buffers = [
            schema.BufferT(offset=1, size=len(each.data)) if index in appended else each
            for index, each in enumerate(root.buffers)
        ]
        head = _flatbuffer(root)
        pieces, end, packed = [memoryview(head)], len(head), schema.Model.GetRootAs(head)
        for index, data in appended.items():
            pieces += [_PADDING[: -end % len(_PADDING)], memoryview(data)]
            end += len(pieces[-2])
            # Offsets depend on the flatbuffer's length, so they replace placeholders in it.
            table = packed.Buffers(index)._tab
            struct.pack_into("<Q", head, table.Pos + table.Offset(_BUFFER_OFFSET_FIELD), end)
            end += len(data)
        return join_content([*pieces, _PADDING], end + len(_PADDING))

    def _code(self, name: str, version: int) -> int:
        if (name, version) not in self._codes:
            code = schema.OperatorCodeT()
            code.version = version
            if name.startswith("custom:"):
                code.builtinCode = schema.BuiltinOperator.CUSTOM
                code.customCode = name.removeprefix("custom:").encode()
            else:
                code.builtinCode = getattr(schema.BuiltinOperator, name)
            code.deprecatedBuiltinCode = min(code.builtinCode, _LAST_DEPRECATED_CODE)
            self._codes[name, version] = len(self.root.operatorCodes)
            self.root.operatorCodes.append(code)
        return self._codes[name, version]
