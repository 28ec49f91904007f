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
        self.layouts: dict[tuple[Any, int], _Layout] = {}
        """By class and vtable, which most tables share with many others."""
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
        start = position + _OFFSET.unpack_from(self.content, position)[0]
        return start + 4, _OFFSET.unpack_from(self.content, start)[0]


_Reader = Callable[[_File, int], Any]
"""Decodes the field at a position in the file."""
_Layout = tuple[list[tuple[str, _Reader, int]], bool]
"""The name, reader and offset of each common field of a table, and whether it has others."""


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

    def layout_at(content: Content, vtable: int) -> _Layout:
        if vtable < 0:
            raise ValueError("a table lies before the start of the file")
        count = max((_VTABLE_SIZE.unpack_from(content, vtable)[0] - 3) // 2, 0)
        offsets = struct.unpack_from(f"<{min(count, len(names))}H", content, vtable + 4)
        present = [pair for pair in zip(names, offsets, strict=False) if pair[1]]
        common = [(name, readers[name], offset) for name, offset in present if name in readers]
        return common, len(common) < len(present)

    def read(file: _File, position: int) -> Any:
        content = file.content
        start = position + _OFFSET.unpack_from(content, position)[0]
        vtable = start - _VTABLE_DISTANCE.unpack_from(content, start)[0]
        if (layout := file.layouts.get((kind, vtable))) is None:
            layout = file.layouts[kind, vtable] = layout_at(content, vtable)
        common, is_rare = layout
        fields = {name: reader(file, start + offset) for name, reader, offset in common}
        if not is_rare:
            return kind(**fields)
        table = kind.InitFromBuf(content, start)
        file.count_object([value for name, value in vars(table).items() if name not in fields])
        return table

    return read


_BYTE, _BOOL, _INT, _UINT, _LONG = map(_scalar, "b?iIQ")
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
    builtinOptions=lambda file, position: position,
    customOptions=_BYTES,
    mutatingVariableInputs=_vector("?"),
    intermediates=_INTS,
    debugMetadataIndex=_INT,
    builtinOptions2Type=_scalar("B"),
    builtinOptions2=lambda file, position: position,
)
_COMMON_OPTIONS = {
    schema.BuiltinOptions.AddOptions: _table(
        schema.AddOptionsT, fusedActivationFunction=_BYTE, potScaleInt16=_BOOL
    ),
    schema.BuiltinOptions.SubOptions: _table(
        schema.SubOptionsT, fusedActivationFunction=_BYTE, potScaleInt16=_BOOL
    ),
    schema.BuiltinOptions.MulOptions: _table(schema.MulOptionsT, fusedActivationFunction=_BYTE),
    schema.BuiltinOptions.FullyConnectedOptions: _table(
        schema.FullyConnectedOptionsT,
        fusedActivationFunction=_BYTE,
        keepNumDims=_BOOL,
        asymmetricQuantizeInputs=_BOOL,
    ),
}
_COMMON_OPTIONS_2 = {
    schema.BuiltinOptions2.StableHLOCompositeOptions: _table(
        schema.StableHLOCompositeOptionsT,
        name=_string,
        decompositionSubgraphIndex=_INT,
        compositeAttributes=_BYTES,
    )
}


def _options(file: _File, position: int, kind: int, common: dict[int, _Reader], create: Any) -> Any:
    if kind in common:
        return common[kind](file, position)
    file.count_object(options := create(kind, Table(file.content, file.follow(position))))
    return options


def _operator(file: _File, position: int) -> Any:
    operator = _OPERATOR(file, position)
    if type(place := operator.builtinOptions) is int:
        operator.builtinOptions = _options(
            file, place, operator.builtinOptionsType, _COMMON_OPTIONS, schema.BuiltinOptionsCreator
        )
    if type(place := operator.builtinOptions2) is int:
        kind, create = operator.builtinOptions2Type, schema.BuiltinOptions2Creator
        operator.builtinOptions2 = _options(file, place, kind, _COMMON_OPTIONS_2, create)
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
_NAMES = partial(_tables, _table(schema.TensorMapT, name=_string, tensorIndex=_UINT))
_MODEL = _table(
    schema.ModelT,
    version=_UINT,
    operatorCodes=partial(_tables, _table(schema.OperatorCodeT)),
    subgraphs=partial(_tables, _SUBGRAPH),
    description=_string,
    buffers=partial(_tables, _table(schema.BufferT, data=_BYTES, offset=_LONG, size=_LONG)),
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
