"""Decodes the flatbuffer of a .tflite file, through LiteRT's schema."""

from typing import Any

from ai_edge_litert import schema_py_generated as schema

from nndriver.errors import invalid, require
from nndriver.model.subgraph import ChannelQuantization, Operand
from nndriver.model.types import Lifetime, OperandType, Shape

_SCHEMA_VERSION = 3


def _names(enum: Any) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if not name.startswith("_")}


_OPERATOR_NAMES = _names(schema.BuiltinOperator)
_TYPE_NAMES = _names(schema.TensorType)
_PLAIN_TYPES = {
    "FLOAT32": OperandType.TENSOR_FLOAT32,
    "FLOAT16": OperandType.TENSOR_FLOAT16,
    "BOOL": OperandType.TENSOR_BOOL8,
    "INT8": OperandType.TENSOR_INT8,
    "UINT8": OperandType.TENSOR_UINT8,
    "INT16": OperandType.TENSOR_INT16,
    "INT32": OperandType.TENSOR_INT32,
    "UINT32": OperandType.TENSOR_UINT32,
    "INT64": OperandType.TENSOR_INT64,
}
_QUANTIZED_TYPES = {
    "UINT8": OperandType.TENSOR_QUANT8_ASYMM,
    "INT8": OperandType.TENSOR_QUANT8_ASYMM_SIGNED,
    "INT16": OperandType.TENSOR_QUANT16_SYMM,
}


def has_identifier(content: bytes) -> bool:
    return content[4:8] == b"TFL3"


def integers(vector: Any) -> tuple[int, ...]:
    """A flatbuffer vector, which is None when absent."""
    return () if vector is None else tuple(int(value) for value in vector)


def text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


class TfliteFile:
    def __init__(self, content: bytes) -> None:
        require(has_identifier(content), "not a .tflite file: it lacks the identifier TFL3")
        self._content = content
        self.root = schema.ModelT.InitFromPackedBuf(content, 0)
        require(
            self.root.version == _SCHEMA_VERSION,
            f"the .tflite schema version is {self.root.version}, not {_SCHEMA_VERSION}",
        )
        require(self.root.subgraphs, "the .tflite file has no subgraphs")

    def operator_name(self, operator: Any) -> str:
        code = self.root.operatorCodes[operator.opcodeIndex]
        # Old converters fill only the deprecated field, and new ones cap it at 127.
        builtin = max(code.builtinCode, code.deprecatedBuiltinCode)
        if builtin == schema.BuiltinOperator.CUSTOM:
            return f"custom:{text(code.customCode)}"
        return _OPERATOR_NAMES.get(builtin, f"BUILTIN_{builtin}")

    def operand(self, tensor: Any, lifetime: Lifetime) -> Operand:
        """The tensor as an operand with that lifetime, or as a constant if it has a value."""
        stated = integers(tensor.shape)
        data = self._buffer(tensor.buffer)
        shape: Shape | None
        if lifetime is Lifetime.SUBGRAPH_INPUT:
            shape, data = integers(tensor.shapeSignature) or stated, b""
        elif lifetime.is_constant:
            require(tensor.sparsity is None, "sparse tensors are not supported")
            shape = stated
        else:
            # LiteRT works these shapes out anew, so converters leave stale ones behind.
            shape, data = None, b""
        kind, scale, zero_point, channels = _quantized_type(tensor)
        name = text(tensor.name)
        return Operand(kind, shape, lifetime, scale, zero_point, channels, data, name, stated)

    def has_value(self, tensor: Any) -> bool:
        return bool(self._buffer(tensor.buffer)) or 0 in integers(tensor.shape)

    def _buffer(self, index: int) -> bytes:
        if index == 0 and not self.root.buffers:
            return b""
        buffer = self.root.buffers[index]
        if buffer.offset > 1:  # Stored after the flatbuffer; 1 is a placeholder.
            end = buffer.offset + buffer.size
            require(end <= len(self._content), "the file is truncated: its weights are cut off")
            return self._content[buffer.offset : end]
        return b"" if buffer.data is None else bytes(buffer.data)


def _quantized_type(tensor: Any) -> tuple[OperandType, float, int, ChannelQuantization | None]:
    name = _TYPE_NAMES.get(tensor.type, str(tensor.type))
    if name not in _PLAIN_TYPES:
        raise invalid(f"the element type {name} is not supported")
    plain, parameters = _PLAIN_TYPES[name], tensor.quantization
    scales = [] if parameters is None or parameters.scale is None else list(parameters.scale)
    if not any(scales) or plain.dtype.kind not in "iu":
        return plain, 0.0, 0, None
    if name not in _QUANTIZED_TYPES:  # A bias; the HAL leaves per-channel scales implicit.
        return plain, float(scales[0]) if len(scales) == 1 else 0.0, 0, None
    zero_points = integers(parameters.zeroPoint) or (0,)
    if len(scales) == 1:
        return _QUANTIZED_TYPES[name], float(scales[0]), zero_points[0], None
    require(
        name == "INT8" and not any(zero_points),
        "per-channel quantization is supported only for symmetric int8",
    )
    channels = ChannelQuantization(tuple(map(float, scales)), parameters.quantizedDimension)
    return OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL, 0.0, 0, channels
