"""Decodes a flatbuffer into LiteRT's generated classes, several times faster than they do.

Only the common fields of the numerous tables are read here. A table that has any other field goes
to its generated class, so a newer schema loses nothing.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from flatbuffers.table import Table

from nndriver import limits
from nndriver.budget import OBJECT_BYTES, Charge
from nndriver.formats.tflite import schema
from nndriver.model.content import Content
from nndriver.model.extent import Extent

_OFFSET, _VTABLE_DISTANCE, _VTABLE_SIZE = map(struct.Struct, ("<I", "<i", "<H"))
_TABLE_BYTES = 64
_MOST_GROWTH = 32


class _File:
    """The file being decoded, with a cap on how much may be read from it.

    Offsets may name the same bytes many times, so a small file could otherwise fill memory.
    """

    def __init__(self, content: Content) -> None:
        self.content = content
        self._left = _MOST_GROWTH * len(content) + 2**20

    def count(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ValueError("it describes far more than it holds")

    def count_object(self, value: Any) -> None:
        """Counts the size of an object that a generated class has decoded."""
        if isinstance(value, bytes | np.ndarray):
            self.count(len(value))
        elif isinstance(value, list) or hasattr(value, "__dict__"):
            self.count(_TABLE_BYTES)
            for each in value if isinstance(value, list) else vars(value).values():
                self.count_object(each)

    def follow(self, position: int) -> int:
        return position + int(_OFFSET.unpack_from(self.content, position)[0])

    def vector(self, position: int) -> tuple[int, int]:
        """The position of a vector's first element, and its length."""
        start = self.follow(position)
        return start + 4, _OFFSET.unpack_from(self.content, start)[0]


_Reader = Callable[[_File, int], Any]
"""Decodes the field at a position in the file."""


def _scalar(code: str) -> _Reader:
    unpack = struct.Struct(f"<{code}").unpack_from
    return lambda file, position: unpack(file.content, position)[0]


def _vector(code: str) -> _Reader:
    dtype = np.dtype(code)
    weight = 0 if code == "u1" else dtype.itemsize  # Buffers stay views, and cost nothing.

    def read(file: _File, position: int) -> Any:
        start, length = file.vector(position)
        file.count(length * weight)
        return np.frombuffer(file.content, dtype, length, start)

    return read


def _string(file: _File, position: int) -> bytes:
    start, length = file.vector(position)
    file.count(len(string := file.content[start : start + length]))
    return string


def _tables(read_one: _Reader, file: _File, position: int) -> list[Any]:
    start, length = file.vector(position)
    file.count(length * _TABLE_BYTES)
    return [read_one(file, entry) for entry in range(start, start + 4 * length, 4)]


def _table(kind: Any, **readers: _Reader) -> _Reader:
    """A reader for a table. A generated class lists its fields in the order of their slots."""
    names = list(vars(kind()))

    def read(file: _File, position: int) -> Any:
        content, start = file.content, file.follow(position)
        vtable = start - _VTABLE_DISTANCE.unpack_from(content, start)[0]
        if vtable < 0:
            raise ValueError("a table lies before the start of the file")
        count = max((_VTABLE_SIZE.unpack_from(content, vtable)[0] - 3) // 2, 0)
        offsets = struct.unpack_from(f"<{min(count, len(names))}H", content, vtable + 4)
        fields, is_rare = {}, False
        for name, offset in zip(names, offsets, strict=False):
            if offset:
                if name in readers:
                    fields[name] = readers[name](file, start + offset)
                else:
                    is_rare = True
        if not is_rare:
            return kind(**fields)
        table = kind.InitFromBuf(content, start)
        file.count_object([value for name, value in vars(table).items() if name not in fields])
        return table

    return read


_BYTE, _BOOL, _INT, _UINT = map(_scalar, "b?iI")
_INTS, _FLOATS, _BYTES = map(_vector, ("<i4", "<f4", "u1"))

_QUANTIZATION = _table(
    schema.QuantizationParametersT,
    min=_FLOATS,
    max=_FLOATS,
    scale=_FLOATS,
    zeroPoint=_vector("<i8"),
    quantizedDimension=_INT,
)
_TENSOR = _table(
    schema.TensorT,
    shape=_INTS,
    type=_BYTE,
    buffer=_UINT,
    name=_string,
    quantization=_QUANTIZATION,
    isVariable=_BOOL,
    shapeSignature=_INTS,
    hasRank=_BOOL,
)
_OPERATOR = _table(
    schema.OperatorT,
    opcodeIndex=_UINT,
    inputs=_INTS,
    outputs=_INTS,
    builtinOptionsType=_scalar("B"),
    builtinOptions=lambda file, position: Table(file.content, file.follow(position)),
    customOptions=_BYTES,
    mutatingVariableInputs=_vector("?"),
    intermediates=_INTS,
    debugMetadataIndex=_INT,
)


def _operator(file: _File, position: int) -> Any:
    operator = _OPERATOR(file, position)
    if isinstance(options := operator.builtinOptions, Table):
        operator.builtinOptions = schema.BuiltinOptionsCreator(operator.builtinOptionsType, options)
        file.count_object(operator.builtinOptions)
    return operator


_SUBGRAPH = _table(
    schema.SubGraphT,
    tensors=partial(_tables, _TENSOR),
    inputs=_INTS,
    outputs=_INTS,
    operators=partial(_tables, _operator),
    name=_string,
    debugMetadataIndex=_INT,
)
_NAMES = partial(_tables, _table(schema.TensorMapT))
_MODEL = _table(
    schema.ModelT,
    version=_UINT,
    operatorCodes=partial(_tables, _table(schema.OperatorCodeT)),
    subgraphs=partial(_tables, _SUBGRAPH),
    description=_string,
    buffers=partial(_tables, _table(schema.BufferT, data=_BYTES)),
    metadataBuffer=_INTS,
    metadata=partial(_tables, _table(schema.MetadataT)),
    signatureDefs=partial(_tables, _table(schema.SignatureDefT, inputs=_NAMES, outputs=_NAMES)),
)


def decode(content: Content, charge: Charge) -> Any:
    """Decodes the file into the schema's ModelT, after checking its size against the limits."""
    root = schema.Model.GetRootAs(content)
    _check_count(content, count := root.SubgraphsLength())
    limits.check("subgraphs", count, "the model's subgraphs")
    parts = [*map(root.Subgraphs, range(count))]
    operators = sum(part.OperatorsLength() for part in parts)
    extent = Extent(operators, sum(part.TensorsLength() for part in parts), count)
    _check_count(content, tables := operators + extent.operands + root.BuffersLength())
    extent.check()
    charge.add(tables * OBJECT_BYTES, "the model")
    return _MODEL(_File(content), 0)


def _check_count(content: Content, tables: int) -> None:
    if 4 * tables > len(content):
        raise ValueError("it lists more tables than it has room for")
