"""Checks the arrays of a request against the model's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nndriver.backend.contract import DeviceTensor
from nndriver.errors import DriverError, invalid
from nndriver.interface import Inputs
from nndriver.model.structure import check_size
from nndriver.model.subgraph import Operand
from nndriver.model.types import Array, fits, shape_text


def check_count(given: Inputs, count: int) -> None:
    if not isinstance(given, Sequence):
        raise invalid(f"inputs must be a list with one array for each, not {type(given).__name__}")
    if len(given) != count:
        raise invalid(f"the model takes {count} input(s), but {len(given)} were given")


def as_array(value: ArrayLike, dtype: np.dtype[Any]) -> Array:
    """Converts only what cannot change a value: a wrong type is usually a missed preprocessing."""
    if dtype.kind == "O":
        return _as_strings(value)
    if isinstance(value, np.ndarray) and value.dtype == dtype:
        if dtype.kind == "b":  # An array made from bytes may hold true as 2, which kernels misread.
            return np.asarray(value.view(np.uint8) != 0)
        return np.asarray(value)
    if isinstance(value, bool | int | float) and np.result_type(dtype, value) == dtype:
        try:
            return np.asarray(value, dtype)
        except OverflowError as error:
            raise invalid(str(error)) from None
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise invalid(f"it is not an array: {error}") from None
    bytes_as_booleans = dtype.kind == "b" and array.dtype.name == "uint8"
    if array.dtype.newbyteorder("=") == dtype or bytes_as_booleans:
        return array.astype(dtype)
    raise invalid(f"it must be {dtype}, not {array.dtype}")


def _as_strings(value: ArrayLike) -> Array:
    strings = np.array(value, object)
    for position, each in np.ndenumerate(strings):
        if not isinstance(each, str | bytes):
            raise invalid(f"it must hold strings, not {type(each).__name__}")
        strings[position] = each.encode() if isinstance(each, str) else bytes(each)
    return strings


def at_input(error: DriverError, position: int, name: str) -> DriverError:
    return DriverError(error.status, f"input {position}{f' ({name!r})' if name else ''}: {error}")


def checked_inputs(operands: Sequence[Operand], given: Inputs) -> list[Array | None]:
    check_count(given, len(operands))
    arrays = []
    for position, (operand, value) in enumerate(zip(operands, given, strict=True)):
        try:
            arrays.append(None if value is None else _checked(value, operand))
        except DriverError as error:
            raise at_input(error, position, operand.name) from None
    return arrays


def _checked(value: Any, operand: Operand) -> Any:
    if isinstance(value, DeviceTensor):  # A buffer, which was checked against its role.
        return value
    array = as_array(value, operand.type.dtype)
    if array.shape == operand.shape:
        return array
    if operand.shape == () and array.shape == (1,):
        return array.reshape(())
    if not fits(array.shape, operand.shape):
        wanted, found = shape_text(operand.shape), shape_text(array.shape)
        raise invalid(f"it must have shape {wanted}, not {found}")
    check_size(array.shape, array.itemsize)
    return array
