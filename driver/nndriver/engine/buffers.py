"""The HAL's driver-managed buffers: tensors that pass between models without leaving the device."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from nndriver.backend.contract import DeviceTensor
from nndriver.backend.residency import Resident, device_tensor, on_host
from nndriver.budget import Account, Charge
from nndriver.compiler.executable import Executable
from nndriver.errors import DriverError, ErrorStatus, invalid, located, require
from nndriver.model.structure import check_size
from nndriver.model.subgraph import Operand, array_from_bytes
from nndriver.model.types import UNKNOWN, Array, Shape, fits, is_known, shape_text

_tokens = count(1)


def from_dimensions(dimensions: Sequence[int]) -> Shape | None:
    """In the HAL, 0 is an unknown extent, and no dimensions say nothing."""
    require(min(dimensions, default=0) >= 0, f"the dimensions {list(dimensions)} are negative")
    return tuple(extent or UNKNOWN for extent in dimensions) or None


def combined(first: Shape | None, second: Shape | None) -> Shape | None:
    """All that the two say of one shape."""
    if first is None or second is None:
        return second if first is None else first
    shape = tuple(map(max, first, second))
    require(
        len(first) == len(second) and fits(shape, first) and fits(shape, second),
        f"the shapes {shape_text(first)} and {shape_text(second)} disagree",
    )
    return shape


@dataclass(frozen=True)
class Role:
    """One input or output of one prepared model."""

    handle: str
    executable: Executable
    is_input: bool
    index: int

    @property
    def key(self) -> tuple[str, bool, int]:
        """Identifies the role without keeping the model alive."""
        return self.handle, self.is_input, self.index

    def operand(self) -> Operand:
        model = self.executable
        operands = model.input_operands if self.is_input else model.output_operands
        side = "input" if self.is_input else "output"
        require(0 <= self.index < len(operands), f"the model has no {side} {self.index}")
        return operands[self.index]


def shape_for_roles(shape: Shape | None, roles: Sequence[Role]) -> Shape | None:
    """All that they say of a buffer's shape. They must agree on its type and quantization."""
    first = _encoding(roles[0].operand())
    for role in roles:
        with located(f"the role as {'input' if role.is_input else 'output'} {role.index}"):
            operand = role.operand()
            require(
                _encoding(operand) == first, "its type or quantization is unlike the first role's"
            )
            shape = combined(shape, operand.shape)
    return shape


class Buffer:
    """A tensor that the driver keeps. If runs overlap, it may end up with the value of either."""

    def __init__(
        self, dimensions: Sequence[int], roles: Sequence[Role], client: Hashable = None
    ) -> None:
        require(roles, "a buffer needs a role")
        self.token = next(_tokens)
        self._roles = {role.key for role in roles}
        require(len(self._roles) == len(roles), "a role is repeated")
        self.shape = shape_for_roles(from_dimensions(dimensions), roles)
        """As far as the descriptor and the roles fix it."""
        first = roles[0].operand()
        self.dtype, self.encoding = first.type.dtype, _encoding(first)
        require(not self.dtype.hasobject, "a buffer cannot hold strings")
        self._backends = [
            backend for role in roles for backend in role.executable.backends_in_use()
        ]
        self._charge = Charge(account=Account(client=client))
        self._tensor: DeviceTensor | None = None
        self._value: Resident | None = None
        if is_known(self.shape):  # So that a lack of memory shows now.
            check_size(self.shape, self.dtype.itemsize)
            self.room(self.shape)

    def check_role(self, role: Role) -> None:
        require(role.key in self._roles, "the buffer was not allocated for this role")

    @property
    def is_empty(self) -> bool:
        return self._value is None

    def value(self) -> Resident:
        value = self._value
        if value is None:
            raise DriverError(
                ErrorStatus.GENERAL_FAILURE,
                "the buffer is empty: it was never written, or its last write failed",
            )
        return value

    def room(self, shape: Shape) -> DeviceTensor | None:
        """Where a run can write it directly."""
        tensor, size = self._tensor, math.prod(shape) * self.dtype.itemsize
        self._charge.resize(size, "the buffer")
        if tensor is None or tensor.shape != shape:
            tensor = self._tensor = device_tensor(self._backends, self.dtype, shape)
        return tensor

    def keep(self, value: Resident) -> None:
        """Takes a tensor from `room`, or an array that nobody changes afterwards."""
        if not isinstance(value, DeviceTensor) and (tensor := self.room(value.shape)):
            tensor.write(value)
            value = tensor
        self._value = value

    def clear(self) -> None:
        self._value = None

    def copy_from(self, content: bytes, dimensions: Sequence[int]) -> None:
        shape = combined(self.shape, from_dimensions(dimensions))
        if not is_known(shape):
            raise invalid(f"the copy needs dimensions, since the shape is {shape_text(shape)}")
        check_size(shape, self.dtype.itemsize)
        _check_byte_count(len(content), math.prod(shape) * self.dtype.itemsize)
        self.keep(array_from_bytes(content, self.dtype).reshape(shape))

    def copy_to(self, size: int) -> Array:
        array = on_host(self.value())
        _check_byte_count(size, array.nbytes)
        return array


@contextmanager
def cleared_on_failure(buffers: Sequence[Buffer]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for buffer in buffers:
            buffer.clear()
        raise


def _encoding(operand: Operand) -> object:
    return operand.type, operand.scale, operand.zero_point, operand.channels


def _check_byte_count(given: int, wanted: int) -> None:
    require(given == wanted, f"the buffer has {wanted} bytes, and the memory {given}")
