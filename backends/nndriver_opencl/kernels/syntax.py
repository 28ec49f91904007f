"""Small pieces of OpenCL C: types, literals, vectors and index arithmetic."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from nndriver.graph.ir import Tensor
from nndriver.model.types import Shape

_STORAGE_TYPES = {
    "float32": "float",
    "float16": "half",
    "complex64": "long",
    "int64": "long",
    "int32": "int",
    "uint32": "uint",
    "int16": "short",
    "uint16": "ushort",
    "int8": "char",
    "uint8": "uchar",
    "bool": "uchar",
}


def vector_of(scalar: str, width: int) -> str:
    return scalar if width == 1 else f"{scalar}{width}"


def storage_type(tensor: Tensor, width: int = 1) -> str:
    return vector_of(_STORAGE_TYPES[tensor.dtype.name], width)


def value_type(tensor: Tensor, width: int = 1) -> str:
    """What holds an element in a register. Quantized elements keep their zero point."""
    if tensor.is_float:
        return vector_of("float", width)
    return storage_type(tensor, width) if tensor.dtype.itemsize >= 4 else vector_of("int", width)


def raw_type(tensor: Tensor, width: int) -> str:
    """What one load or store moves. OpenCL has no variables of type half."""
    if tensor.dtype == np.float16:
        return "ushort" if width == 1 else vector_of("int", width // 2)
    return storage_type(tensor, width)


def from_raw(tensor: Tensor, width: int, raw: str) -> str:
    if tensor.dtype == np.float16:
        return f"{vector_of('from_half', width)}({raw})"
    return converted(raw, storage_type(tensor, width), value_type(tensor, width))


def to_raw(tensor: Tensor, width: int, value: str) -> str:
    if tensor.dtype == np.float16:
        return f"{vector_of('to_half', width)}({value})"
    return converted(value, value_type(tensor, width), storage_type(tensor, width))


def float_literal(value: float) -> str:
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    if math.isnan(rounded):
        return "NAN"
    if math.isinf(rounded):
        return "INFINITY" if rounded > 0 else "(-INFINITY)"
    return f"({rounded:.9e}f)"


def setting(value: int) -> str:
    """An int that stages may differ in, and still share their code. See `frames`."""
    return f"SETTING({value})"


def literal(tensor: Tensor, value: float) -> str:
    """A stored value, in the tensor's value type."""
    if tensor.is_float:
        return float_literal(value)
    if tensor.quantization is not None and tensor.dtype.itemsize < 4:
        return setting(int(value))
    if value == -(2**63):
        return "LONG_MIN"
    return f"(({value_type(tensor)}){int(value)}L)"


def repeated_byte(value: int) -> str:
    """A word of four such bytes."""
    return setting(int.from_bytes(bytes([value % 256] * 4), signed=True))


def converted(expression: str, source: str, target: str) -> str:
    return expression if source == target else f"convert_{target}({expression})"


def lane(expression: str, width: int, index: int) -> str:
    return expression if width == 1 else f"{expression}.s{index}"


def vector(scalar: str, lanes: Sequence[str]) -> str:
    return f"({vector_of(scalar, len(lanes))})({', '.join(lanes)})"


def widest(*counts: int) -> int:
    """The widest vector that divides every count."""
    return math.gcd(4, *counts)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two_at_most(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


def strides_of(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def coordinates(index: str, shape: Shape) -> list[str]:
    """The coordinates of a flat index that lies inside the shape."""
    found = []
    for axis, (extent, stride) in enumerate(zip(shape, strides_of(shape), strict=True)):
        quotient = f"({index})" if stride == 1 else f"({index}) / {stride}u"
        outermost = math.prod(shape[:axis]) == 1
        found.append("0u" if extent == 1 else f"({quotient}{'' if outermost else f' % {extent}u'})")
    return found


def weighted_sum(terms: Iterable[str], weights: Iterable[int], offset: int = 0) -> str:
    """In unsigned arithmetic, where a negative weight wraps to the right result."""
    parts = [
        term if weight == 1 else f"{term} * {weight % 2**32}u"
        for term, weight in zip(terms, weights, strict=True)
        if weight and term != "0u"
    ]
    return f"({' + '.join([*parts, f'{offset}u'] if offset or not parts else parts)})"


def flat_index(position: Iterable[str], shape: Shape) -> str:
    return weighted_sum(position, strides_of(shape))


def merged_axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[Shape, list[int]]:
    """The same walk through memory, with as few axes as can describe it."""
    extents: list[int] = []
    steps: list[int] = []
    for extent, stride in zip(shape, strides, strict=True):
        if extent == 1:
            continue
        if steps and steps[-1] == stride * extent:
            extents[-1], steps[-1] = extents[-1] * extent, stride
        else:
            extents.append(extent)
            steps.append(stride)
    return (tuple(extents), steps) if extents else ((1,), [0])
