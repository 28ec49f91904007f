"""Between arrays and the protocol's tensors."""

import math
import struct
from typing import Any

import numpy as np

from nndriver.errors import invalid, require
from nndriver.model.types import Array, Shape, shape_text
from nndriver.v1 import inference_pb2 as pb

_TYPES = [
    ("BOOL", "bool", "bool_contents"),
    ("UINT8", "uint8", "uint_contents"),
    ("UINT16", "uint16", "uint_contents"),
    ("UINT32", "uint32", "uint_contents"),
    ("UINT64", "uint64", "uint64_contents"),
    ("INT8", "int8", "int_contents"),
    ("INT16", "int16", "int_contents"),
    ("INT32", "int32", "int_contents"),
    ("INT64", "int64", "int64_contents"),
    ("FP16", "float16", None),
    ("FP32", "float32", "fp32_contents"),
    ("FP64", "float64", "fp64_contents"),
    ("BYTES", "object", "bytes_contents"),
]
DATATYPES = {np.dtype(dtype): datatype for datatype, dtype, _ in _TYPES}
_FIELDS = {np.dtype(dtype): field for _, dtype, field in _TYPES}
_LENGTH = struct.Struct("<I")

Raw = bytes | memoryview
"""A tensor's bytes, as the protocol lays them out."""


def from_raw(content: Raw, dtype: np.dtype[Any], shape: Shape) -> Array:
    """It shares the content's memory, unless it holds strings."""
    if dtype.hasobject:
        return np.array(_split(bytes(content), math.prod(shape)), object).reshape(shape)
    check_length(len(content), dtype, shape)
    return np.ndarray(shape, dtype, content)


def check_length(length: int, dtype: np.dtype[Any], shape: Shape) -> None:
    """Of a tensor's raw bytes. Strings may have any."""
    if length != (needed := math.prod(shape) * dtype.itemsize) and not dtype.hasobject:
        raise invalid(f"{DATATYPES[dtype]} {shape_text(shape)} takes {needed} bytes, not {length}")


def from_contents(contents: pb.InferTensorContents, dtype: np.dtype[Any], shape: Shape) -> Array:
    datatype, field, count = DATATYPES[dtype], _FIELDS[dtype], math.prod(shape)
    if field is None:
        raise invalid(f"{datatype} can travel only in raw_input_contents")
    for used, _ in contents.ListFields():
        require(used.name == field, f"{datatype} belongs in {field}, not in {used.name}")
    values = getattr(contents, field)
    require(len(values) == count, f"{shape_text(shape)} takes {count} values, not {len(values)}")
    try:
        return np.fromiter(values, dtype, count).reshape(shape)
    except OverflowError:
        raise invalid(f"a value is outside the range of {datatype}") from None


def to_raw(array: Array) -> Array:
    """Flat uint8. It shares the array's memory where it can."""
    if array.dtype.hasobject:
        content = b"".join([_LENGTH.pack(len(each)) + each for each in array.flat])
        return np.frombuffer(content, np.uint8)
    return array.ravel().view(np.uint8)


def _split(content: bytes, count: int) -> list[bytes]:
    strings: list[bytes] = []
    end = 0
    while len(strings) < count and (start := end + _LENGTH.size) <= len(content):
        end = start + _LENGTH.unpack_from(content, end)[0]
        strings.append(content[start:end])
    require(
        len(strings) == count and end == len(content),
        f"its {len(content)} bytes are not {count} strings, each after its length in 4 bytes",
    )
    return strings
