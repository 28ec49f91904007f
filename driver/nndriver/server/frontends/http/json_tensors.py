"""Between a tensor's JSON "data" and its raw bytes. Large ones are converted in slices."""

import math
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import rapidjson

from nndriver.errors import invalid, require
from nndriver.model.types import Array, Shape, shape_text
from nndriver.server.calls.inference import tensors
from nndriver.server.frontends.json_documents import let_other_threads_run

DTYPES = {datatype: dtype for dtype, datatype in tensors.DATATYPES.items()}

_SLICE = 2**12
_ELEMENTS: dict[str, tuple[set[type], str]] = {
    "b": ({bool}, "true and false"),
    "i": ({int}, "integers"),
    "u": ({int}, "integers"),
    "f": ({int, float}, "numbers"),
    "O": ({str}, "strings"),
}
"""By NumPy's kind. NumPy itself would turn 1.5, true or "1" into the integer 1."""


def to_raw(data: object, datatype: str, shape: Shape) -> bytes:
    """`data` is flat, or nested exactly as `shape` is."""
    if datatype not in DTYPES:
        raise invalid(f"{datatype[:40]!r} is not a datatype; those are {', '.join(DTYPES)}")
    values = _flattened(data, shape)
    return b"".join([_encoded(each, datatype) for each in _slices(values)])


def to_json(raw: Array, datatype: str, shape: Shape) -> bytes:
    """A flat array. A float is written with enough digits to be read back exactly."""
    values = tensors.from_raw(raw.data, DTYPES[datatype], shape).reshape(-1)
    try:
        texts = [rapidjson.dumps(each.tolist())[1:-1].encode() for each in _slices(values)]
    except UnicodeDecodeError:
        raise invalid('it is not UTF-8 text, so ask for it with "binary_data": true') from None
    return b"[%b]" % b",".join(texts)


def _slices(values: Sequence[Any] | Array) -> Iterator[Any]:
    for start in range(0, len(values), _SLICE):
        if start:
            let_other_threads_run()
        yield values[start : start + _SLICE]


def _flattened(data: object, shape: Shape) -> list[Any]:
    if not isinstance(data, list):
        require(not shape, "'data' must be an array")
        return [data]
    if not data or type(data[0]) is not list:
        count = math.prod(shape)
        require(len(data) == count, f"{shape_text(shape)} takes {count} values, not {len(data)}")
        return data
    level = [data]
    for extent in shape:
        rows, level = level, []
        for some in _slices(rows):
            for row in some:
                if type(row) is not list or len(row) != extent:
                    raise invalid(f"'data' must be flat, or nested as {shape_text(shape)}")
                level += row
    return level


def _encoded(values: list[Any], datatype: str) -> bytes:
    dtype = DTYPES[datatype]
    allowed, description = _ELEMENTS[dtype.kind]
    if not allowed.issuperset(map(type, values)):
        wrong = next(each for each in values if type(each) not in allowed)
        raise invalid(f"{datatype} takes {description}, not {reprlib.repr(wrong)}")
    if dtype.hasobject:
        return bytes(tensors.to_raw(np.array([each.encode() for each in values], object)))
    try:
        with np.errstate(over="ignore"):
            array = np.array(values, dtype)
    except OverflowError:
        raise invalid(f"a value is outside the range of {datatype}") from None
    # After parsing, an infinity cannot be told from a number that was too large.
    if dtype.kind == "f" and np.isinf(array).any():
        raise invalid(f"a value is outside the range of {datatype}; infinities need binary data")
    return array.tobytes()
