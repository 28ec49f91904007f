"""Gives what LiteRT's generated classes would make of a flatbuffer, in a fraction of their time.

Only the common fields of the numerous tables are read here. A table that has any other field goes
to its generated class, so a newer schema loses nothing.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers.table import Table

_Reader = Callable[[bytes, int], Any]
"""Takes the file and the position of a field."""

_OFFSET, _VTABLE_DISTANCE, _VTABLE_SIZE = map(struct.Struct, ("<I", "<i", "<H"))


def _follow(content: bytes, position: int) -> int:
    return position + int(_OFFSET.unpack_from(content, position)[0])


def _scalar(code: str) -> _Reader:
    unpack = struct.Struct(f"<{code}").unpack_from
    return lambda content, position: unpack(content, position)[0]


def _vector(code: str) -> _Reader:
    dtype = np.dtype(code)

    def read(content: bytes, position: int) -> Any:
        start = _follow(content, position)
        return np.frombuffer(content, dtype, _OFFSET.unpack_from(content, start)[0], start + 4)

    return read


def _string(content: bytes, position: int) -> bytes:
    start = _follow(content, position) + 4
    return content[start : start + _OFFSET.unpack_from(content, start - 4)[0]]


def _tables(read_one: _Reader, content: bytes, position: int) -> list[Any]:
    start = _follow(content, position) + 4
    end = start + 4 * _OFFSET.unpack_from(content, start - 4)[0]
    return [read_one(content, entry) for entry in range(start, end, 4)]


def _table(kind: Any, **readers: _Reader) -> _Reader:
    """The constructor of a generated class takes its fields in the order of their slots."""
    names = list(vars(kind()))

    def read(content: bytes, position: int) -> Any:
        start = _follow(content, position)
        vtable = start - _VTABLE_DISTANCE.unpack_from(content, start)[0]
        if vtable < 0:
            raise ValueError("a table lies before the start of the file")
        count = max((_VTABLE_SIZE.unpack_from(content, vtable)[0] - 3) // 2, 0)
        offsets = struct.unpack_from(f"<{min(count, len(names))}H", content, vtable + 4)
        fields = {}
        for name, offset in zip(names, offsets, strict=False):
            if offset:
                if name not in readers:
                    return kind.InitFromBuf(content, start)
                fields[name] = readers[name](content, start + offset)
        return kind(**fields)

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
    builtinOptions=lambda content, position: Table(content, _follow(content, position)),
    customOptions=_BYTES,
    mutatingVariableInputs=_vector("?"),
    intermediates=_INTS,
    debugMetadataIndex=_INT,
)


def _operator(content: bytes, position: int) -> Any:
    operator = _OPERATOR(content, position)
    if isinstance(options := operator.builtinOptions, Table):
        operator.builtinOptions = schema.BuiltinOptionsCreator(operator.builtinOptionsType, options)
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
_MODEL = _table(
    schema.ModelT,
    version=_UINT,
    operatorCodes=partial(_tables, _table(schema.OperatorCodeT)),
    subgraphs=partial(_tables, _SUBGRAPH),
    description=_string,
    buffers=partial(_tables, _table(schema.BufferT, data=_BYTES)),
    metadataBuffer=_INTS,
    metadata=partial(_tables, _table(schema.MetadataT)),
    signatureDefs=partial(_tables, _table(schema.SignatureDefT)),
)


def decode(content: bytes) -> Any:
    """The schema's ModelT."""
    return _MODEL(content, 0)
