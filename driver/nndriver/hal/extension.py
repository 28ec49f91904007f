"""The vendor extension as the HAL numbers it: a prefix that the client picks, and a 16-bit ID."""

import zlib
from collections.abc import Sequence
from enum import IntEnum

from nndriver.engine.capabilities import EXTENSION
from nndriver.errors import require
from nndriver.hal.types import Extension, ExtensionNameAndPrefix, ExtensionOperandTypeInformation
from nndriver.model import types
from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.operators import OPERATORS

ID_BITS = 16
_ID_MASK, _MOST_PREFIX = 2**ID_BITS - 1, 2**15 - 1
# Strings have no size, and the HAL needs one for an element.
_TYPES = [each for each in types.OperandType if each.is_extension and not each.dtype.hasobject]

ExtensionOperandType = IntEnum(  # type: ignore[misc]
    "ExtensionOperandType", {each.name: each.code & _ID_MASK for each in _TYPES}
)
# From the name alone, so that a new operator never changes another's ID.
ExtensionOperationType = IntEnum(  # type: ignore[misc]
    "ExtensionOperationType",
    {x: zlib.crc32(x.encode()) & _ID_MASK for x in OPERATORS if x not in HAL_OPERATION_CODES},
)


def described(name: str) -> Extension:
    own = (
        ExtensionOperandTypeInformation(each.code & _ID_MASK, each.is_tensor, each.dtype.itemsize)
        for each in _TYPES
    )
    return Extension(name, tuple(own) if name == EXTENSION else ())


def own_prefix(table: Sequence[ExtensionNameAndPrefix]) -> int | None:
    """The one that a valid table gives this driver's extension."""
    names, prefixes = {x.name: x.prefix for x in table}, {each.prefix for each in table}
    require(
        len(names) == len(prefixes) == len(table),
        "extensionNameToPrefix has a name or a prefix twice",
    )
    for prefix in prefixes:
        require(0 < prefix <= _MOST_PREFIX, f"a prefix must be 1 to {_MOST_PREFIX}, not {prefix}")
    return names.get(EXTENSION)
