"""Decodes the flatbuffer of a .tflite file, through LiteRT's schema."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from nndriver.budget import Charge
from nndriver.errors import invalid, require
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.sparse import densify
from nndriver.formats.tflite.versions import versioned_name
from nndriver.model.content import Content
from nndriver.model.structure import check_size
from nndriver.model.subgraph import ChannelQuantization, Operand, bytes_of
from nndriver.model.types import Lifetime, OperandType

_SCHEMA_VERSION = 3
_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)

# The flatbuffers library has no verifier: a bad offset surfaces as one of these.
_DAMAGE = (struct.error, IndexError, TypeError, ValueError, AttributeError, OverflowError)


@cache
def _names(enum: Any) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if not name.startswith("_")}


_RENAMED_TYPES = {"BOOL": "BOOL8", "INT4": "INT8"}
_QUANTIZED_TYPES = {
    OperandType.TENSOR_UINT8: OperandType.TENSOR_QUANT8_ASYMM,
    OperandType.TENSOR_INT8: OperandType.TENSOR_QUANT8_ASYMM_SIGNED,
    OperandType.TENSOR_INT16: OperandType.TENSOR_QUANT16_SYMM,
}


class NotModelled(Exception):
    """Something that LiteRT may run, but that the driver's model cannot express."""


@dataclass(frozen=True)
class Signature:
    """Names for the inputs and outputs of one subgraph, as indexes of its tensors."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise invalid(f"the .tflite file is truncated or damaged ({error})") from error


def has_identifier(content: Content) -> bool:
    return content[4:8] == b"TFL3"


def integers(vector: Any) -> tuple[int, ...]:
    """A flatbuffer vector as a tuple, which is empty if the vector is absent."""
    if type(vector) is tuple:
        return vector
    return () if vector is None else tuple(np.asarray(vector).tolist())


def text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def operator_name(root: Any, operator: Any) -> str:
    """The schema's name for a builtin operator, or "custom:" and the name of a custom one."""
    code = root.operatorCodes[operator.opcodeIndex]
    # Old converters fill only the deprecated field, and new ones cap it at 127.
    builtin = max(code.builtinCode, code.deprecatedBuiltinCode)
    if builtin == schema.BuiltinOperator.CUSTOM:
        return f"custom:{text(code.customCode)}"
    return builtin_name(builtin)


def builtin_name(code: int) -> str:
    return _names(schema.BuiltinOperator).get(code) or f"BUILTIN_{code}"


def type_name(tensor: Any) -> str:
    return _names(schema.TensorType).get(tensor.type) or str(tensor.type)


def plain_type(tensor: Any) -> OperandType:
    return _plain_type(type_name(tensor))


@cache
def _plain_type(name: str) -> OperandType:
    try:
        return OperandType[f"TENSOR_{_RENAMED_TYPES.get(name, name)}"]
    except KeyError:
        raise NotModelled(f"it has a tensor of type {name}") from None


class Tables:
    """A file's flatbuffer as the schema's objects, and their charge."""

    def __init__(self, content: Content) -> None:
        # Not at the top, since importing it loads the schema.
        from nndriver.formats.tflite.decoding import decode

        require(has_identifier(content), "not a .tflite file: it lacks the identifier TFL3")
        self.content, self.charge = content, Charge()
        self.root = decode(content, self.charge)

    def __reduce__(self) -> tuple[Any, ...]:
        """They only save time, so a copy of a model does without."""
        return type(None), ()


_shared_tables: WeakValueDictionary[int, Tables] = WeakValueDictionary()
"""By the id of their content, which they keep alive."""


class TfliteFile:
    """A decoded .tflite file. Its buffers stay views of the content."""

    def __init__(self, content: Content, *, shared: bool = False) -> None:
        """All `shared` files of one content have the same `root`, which nobody may change."""
        self.tables = (shared and _shared_tables.get(id(content))) or Tables(content)
        if shared:
            _shared_tables[id(content)] = self.tables
        self.content, self.root = content, self.tables.root
        self.charge = Charge()
        """For what is imported or copied from the content, and not for the content itself."""
        self.runs_alike_in_litert = True
        """False once the importer has met something that LiteRT would read differently."""
        self._constants: dict[int, Operand] = {}
        self._names: dict[int, str] = {}
        require(
            self.root.version == _SCHEMA_VERSION,
            f"the .tflite schema version is {self.root.version}, not {_SCHEMA_VERSION}",
        )
        require(self.root.subgraphs, "the .tflite file has no subgraphs")
        self.signatures = {
            text(each.signatureKey): Signature(
                each.subgraphIndex, _tensor_map(each.inputs), _tensor_map(each.outputs)
            )
            for each in self.root.signatureDefs or ()
        }

    def subgraph(self, index: int) -> Any:
        require(0 <= index < len(self.root.subgraphs), f"subgraph {index} does not exist")
        return self.root.subgraphs[index]

    def positions_by_name(self, signature: str | None) -> tuple[dict[str, int], dict[str, int]]:
        """Of a signature's inputs and outputs. None is the signature of the first subgraph."""
        of_first = next((each for each in self.signatures.values() if each.subgraph == 0), None)
        found = of_first if signature is None else self.signatures[signature]
        if found is None:
            return {}, {}

        def positions(names: dict[str, int], tensors: Any) -> dict[str, int]:
            places = {index: position for position, index in enumerate(integers(tensors))}
            return {name: places[index] for name, index in names.items() if index in places}

        graph = self.subgraph(found.subgraph)
        return positions(found.inputs, graph.inputs), positions(found.outputs, graph.outputs)

    def operator_name(self, operator: Any) -> str:
        if (name := self._names.get(operator.opcodeIndex)) is None:
            version = self.root.operatorCodes[operator.opcodeIndex].version
            name = versioned_name(operator_name(self.root, operator), version)
            self._names[operator.opcodeIndex] = name
        return name

    def operator_names(self) -> set[str]:
        return {
            self.operator_name(op) for each in self.root.subgraphs for op in each.operators or ()
        }

    def tolerates_half(self) -> bool:
        """Whether the metadata allows float16. Types after "acc" there apply only to sums."""
        return any(
            b"fp16" in bytes(self._buffer(each.buffer)).partition(b"acc")[0]
            for each in self.root.metadata or ()
            if each.name == b"reduced_precision_support"
        )

    def custom_options(self, operator: Any) -> bytes:
        if operator.largeCustomOptionsOffset > 1:
            offset, size = operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize
            return bytes(self._appended(offset, size))
        return b"" if operator.customOptions is None else bytes(operator.customOptions)

    def stored_bytes(self, tensor: Any) -> memoryview:
        """A read-only view of the file."""
        require(not tensor.externalBuffer, "its weights are in another file")
        return self._buffer(tensor.buffer)

    def has_value(self, tensor: Any) -> bool:
        return bool(self.stored_bytes(tensor) or tensor.sparsity) or 0 in integers(tensor.shape)

    def constant(self, tensor: Any) -> Operand:
        """The operand for a stored tensor of this file, made once and then shared."""
        if id(tensor) not in self._constants:
            self._constants[id(tensor)] = self._read_constant(tensor)
        return self._constants[id(tensor)]

    def _read_constant(self, tensor: Any) -> Operand:
        shape, data = integers(tensor.shape), self.stored_bytes(tensor)
        kind, scale, zero_point, channels = _quantized_type(tensor)
        if kind is OperandType.TENSOR_STRING:
            raise NotModelled("it has a constant string")
        check_size(shape, kind.dtype.itemsize)
        require(min(shape, default=0) >= 0, f"shape {list(shape)} is negative")
        size = math.prod(shape) * kind.dtype.itemsize
        if type_name(tensor) == "INT4" or tensor.sparsity is not None:
            self.charge.add(size, "its dense weights")
        if type_name(tensor) == "INT4":
            pairs = np.frombuffer(data[: (size + 1) // 2], np.int8)
            data = bytes_of(np.stack([pairs << 4 >> 4, pairs >> 4], axis=1))[:size]
        if tensor.sparsity is not None:
            data = bytes_of(densify(np.frombuffer(data, kind.dtype), shape, tensor.sparsity))
        require(len(data) >= size, f"it needs {size} bytes of data, but has {len(data)}")
        # Old converters do not align buffers, and kernels may assume that elements are aligned.
        if not (elements := np.frombuffer(data[:size], kind.dtype)).flags.aligned:
            self.charge.add(size, "an aligned copy of its weights")
            data = bytes_of(elements.copy())
        lifetime, name = Lifetime.CONSTANT_COPY, text(tensor.name)
        return Operand(kind, shape, lifetime, scale, zero_point, channels, data[:size], name, shape)

    def computed(self, tensor: Any) -> Operand:
        """The operand for a computed tensor. Its shape is open, as files often state stale ones."""
        kind, scale, zero_point, channels = _quantized_type(tensor)
        if type_name(tensor) == "INT4":
            raise NotModelled("it computes a tensor of type INT4")
        stated, name = integers(tensor.shape), text(tensor.name)
        shape, lifetime = stated if channels else None, Lifetime.TEMPORARY_VARIABLE
        return Operand(kind, shape, lifetime, scale, zero_point, channels, b"", name, stated)

    def _buffer(self, index: int) -> memoryview:
        if index == 0 and not self.root.buffers:
            return memoryview(b"")
        buffer = self.root.buffers[index]
        if buffer.offset > 1:  # 1 is a placeholder.
            return self._appended(buffer.offset, buffer.size)
        return memoryview(b"" if buffer.data is None else buffer.data)

    def _appended(self, offset: int, size: int) -> memoryview:
        require(
            offset + size <= len(self.content), "the file is truncated: its weights are cut off"
        )
        return memoryview(self.content)[offset : offset + size]


def _tensor_map(entries: Any) -> dict[str, int]:
    return dict(sorted((text(each.name), each.tensorIndex) for each in entries or ()))


def _quantized_type(tensor: Any) -> tuple[OperandType, float, int, ChannelQuantization | None]:
    plain, parameters = plain_type(tensor), tensor.quantization
    if parameters is not None and parameters.details is not None:
        raise NotModelled("it has a tensor with blockwise or custom quantization")
    scales = (
        []
        if parameters is None or parameters.scale is None
        else np.asarray(parameters.scale).tolist()
    )
    if not any(scales) or plain.dtype.kind not in "iu":
        return plain, 0.0, 0, None
    if plain not in _QUANTIZED_TYPES:  # A bias; the HAL leaves per-channel scales implicit.
        is_bias = plain in (OperandType.TENSOR_INT32, OperandType.TENSOR_INT64)
        return plain, float(scales[0]) if is_bias and len(scales) == 1 else 0.0, 0, None
    kind, zero_points = _QUANTIZED_TYPES[plain], integers(parameters.zeroPoint) or (0,)
    if len(scales) == 1:
        if zero_points[0] and not kind.is_asymmetric:
            kind = OperandType.TENSOR_QUANT16_ASYMM_SIGNED
        return kind, float(scales[0]), zero_points[0], None
    if plain is not OperandType.TENSOR_INT8 or any(zero_points):
        raise NotModelled(
            f"it has a {plain.dtype} tensor with zero points or scales that the HAL lacks"
        )
    # A channel whose weights are all zero may be given a scale of 0.
    positive = tuple(scale or _SMALLEST_SCALE for scale in scales)
    channels = ChannelQuantization(positive, parameters.quantizedDimension)
    return OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL, 0.0, 0, channels
