"""Decodes a flatbuffer into LiteRT's generated classes, many times faster than they do.

Each field is read for all the tables of a kind at once, and only the common fields are read here. A
table that has any other goes to its generated class, so a newer schema loses nothing. Shapes and
lists of tensors become tuples, and other vectors stay views of the file.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from flatbuffers.table import Table

from nndriver import limits
from nndriver.budget import OBJECT_BYTES, Charge
from nndriver.formats.tflite import schema
from nndriver.model.content import Content
from nndriver.model.extent import Extent
from nndriver.model.types import Array

_TABLE_BYTES = 64
_INTEGER_BYTES = 40  # In a tuple.
_MOST_GROWTH = 32


class _File:
    """The file being decoded, with a cap on how much may be read from it.

    Offsets may name the same bytes many times, so a small file could otherwise fill memory.
    """

    def __init__(self, content: Content, charge: Charge) -> None:
        self.content, self.charge = content, charge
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

    def at(self, code: str, positions: Array) -> Array:
        """The number of this type at each position, which must not be negative."""
        dtype = np.dtype(code)
        count = len(self.content) - dtype.itemsize + 1
        numbers: Array = np.ndarray(count, dtype, self.content, strides=(1,))[positions]
        return numbers

    def follow(self, positions: Array) -> Array:
        targets: Array = positions + self.at("<u4", positions)
        return targets

    def vectors(self, positions: Array, itemsize: int, cost: int) -> tuple[Array, Array]:
        """The position of each one's first element, and its length. `cost` is an element's."""
        heads = self.follow(positions)
        starts, lengths = heads + 4, self.at("<u4", heads).astype(np.int64)
        if (starts + lengths * itemsize > len(self.content)).any():
            raise ValueError("a vector passes the end of the file")
        self.count(int(lengths.sum()) * cost)
        return starts, lengths


_Reader = Callable[[_File, Array], Sequence[Any]]
"""Decodes the field at each of these positions in the file."""


def _scalar(code: str) -> _Reader:
    return lambda file, positions: file.at(code, positions).tolist()


def _vector(code: str) -> _Reader:
    dtype = np.dtype(code)
    cost = 0 if code == "u1" else dtype.itemsize  # Buffers stay views, and cost nothing.

    def read(file: _File, positions: Array) -> list[Array]:
        starts, lengths = file.vectors(positions, dtype.itemsize, cost)
        view = partial(np.frombuffer, file.content, dtype)
        return [*map(view, lengths.tolist(), starts.tolist())]

    return read


def _string(file: _File, positions: Array) -> list[bytes]:
    starts, lengths = file.vectors(positions, 1, 1)
    spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return [file.content[start:end] for start, end in spans]


def _each(read: _Reader, cost: int, file: _File, positions: Array) -> list[Any]:
    """Vectors of 4-byte elements, as slices of what `read` makes of them all."""
    starts, lengths = file.vectors(positions, 4, cost)
    ends, count = lengths.cumsum(), int(lengths.sum())
    file.charge.add(count * cost, "the model")
    entries = np.repeat(starts - 4 * (ends - lengths), lengths) + 4 * np.arange(count)
    elements = read(file, entries)
    return [elements[start:end] for start, end in pairwise([0, *ends.tolist()])]


def _tables(read: _Reader) -> _Reader:
    return partial(_each, read, _TABLE_BYTES)


def _table(kind: Any, deprecated_slot: int | None = None, /, **readers: _Reader) -> _Reader:
    """A reader for tables. A generated class lists its fields by slot, but for deprecated ones."""
    names = list(vars(kind()))
    slots = 4 + 2 * np.array([at for at in range(len(names) + 1) if at != deprecated_slot])
    slots, is_rare = slots[: len(names)], np.array([name not in readers for name in names])

    def read(file: _File, positions: Array) -> list[Any]:
        starts = file.follow(positions)
        vtables = (starts - file.at("<i4", starts))[:, None]
        if (vtables < 0).any():
            raise ValueError("a table lies before the start of the file")
        has_slot = slots < file.at("<u2", vtables)
        offsets = file.at("<u2", vtables + slots * has_slot) * has_slot
        fields = {}
        for slot in np.flatnonzero(offsets.any(axis=0) & ~is_rare):
            (rows,) = offsets[:, slot].nonzero()
            fields[names[slot]] = (
                rows,
                readers[names[slot]](file, starts[rows] + offsets[rows, slot]),
            )
        tables = [kind() for _ in range(len(starts))]
        for row in np.flatnonzero(offsets[:, is_rare].any(axis=1)):
            tables[row] = kind.InitFromBuf(file.content, int(starts[row]))
            file.count_object([x for name, x in vars(tables[row]).items() if name not in readers])
        for name, (rows, values) in fields.items():
            for index, value in zip(rows.tolist(), values, strict=True):
                setattr(tables[index], name, value)
        return tables

    return read


def _position(file: _File, positions: Array) -> Any:
    return positions.tolist()


_BYTE, _BOOL, _INT, _UINT, _LONG = map(_scalar, ("i1", "?", "<i4", "<u4", "<u8"))
_FLOATS, _BYTES = map(_vector, ("<f4", "u1"))
_INTS = partial(_each, lambda file, positions: tuple(_INT(file, positions)), _INTEGER_BYTES)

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
    builtinOptionsType=_scalar("u1"),
    builtinOptions=_position,
    customOptions=_BYTES,
    mutatingVariableInputs=_vector("?"),
    intermediates=_INTS,
    debugMetadataIndex=_INT,
    builtinOptions2Type=_scalar("u1"),
    builtinOptions2=_position,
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


def _operators(file: _File, positions: Array) -> Sequence[Any]:
    operators = _OPERATOR(file, positions)
    _read_options(file, operators, "builtinOptions", _COMMON_OPTIONS, schema.BuiltinOptionsCreator)
    _read_options(
        file, operators, "builtinOptions2", _COMMON_OPTIONS_2, schema.BuiltinOptions2Creator
    )
    return operators


def _read_options(
    file: _File, operators: Sequence[Any], field: str, common: dict[int, _Reader], create: Any
) -> None:
    """Replaces the position in each operator's field by the table there."""

    def generated(kind: int, start: int) -> Any:
        file.count_object(options := create(kind, Table(file.content, start)))
        return options

    by_kind = defaultdict(list)
    for operator in operators:
        if getattr(operator, field) is not None:
            by_kind[getattr(operator, f"{field}Type")].append(operator)
    for kind, users in by_kind.items():
        positions = np.array([getattr(each, field) for each in users])
        if kind in common:
            tables = common[kind](file, positions)
        else:
            tables = [generated(kind, start) for start in file.follow(positions).tolist()]
        for operator, options in zip(users, tables, strict=True):
            setattr(operator, field, options)


_SUBGRAPH = _table(
    schema.SubGraphT,
    tensors=_tables(_TENSOR),
    inputs=_INTS,
    outputs=_INTS,
    operators=_tables(_operators),
    name=_string,
    debugMetadataIndex=_INT,
)
_NAMES = _tables(_table(schema.TensorMapT, name=_string, tensorIndex=_UINT))
_SIGNATURE = _table(
    schema.SignatureDefT,
    3,
    inputs=_NAMES,
    outputs=_NAMES,
    signatureKey=_string,
    subgraphIndex=_UINT,
)
_MODEL = _table(
    schema.ModelT,
    version=_UINT,
    operatorCodes=_tables(_table(schema.OperatorCodeT)),
    subgraphs=_tables(_SUBGRAPH),
    description=_string,
    buffers=_tables(_table(schema.BufferT, data=_BYTES, offset=_LONG, size=_LONG)),
    metadataBuffer=_INTS,
    metadata=_tables(_table(schema.MetadataT)),
    signatureDefs=_tables(_SIGNATURE),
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
    return _MODEL(_File(content, charge), np.zeros(1, np.int64))[0]


def _check_count(content: Content, tables: int) -> None:
    if 4 * tables > len(content):
        raise ValueError("it lists more tables than it has room for")
