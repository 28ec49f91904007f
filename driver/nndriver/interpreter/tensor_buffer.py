"""LiteRT's `TensorBuffer`, whose content moves to the host only when a script reads it."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from nndriver.backend.residency import stays_on_device
from nndriver.errors import located
from nndriver.interface import PreparedModel, Stream
from nndriver.interpreter.device_buffers import DeviceBuffers, DriverBuffer, Role
from nndriver.interpreter.errors import DriverRuntimeError, raised_as, runtime_error, value_error
from nndriver.model.types import Array, Shape, is_known

_UNCONVERTED = (np.dtype(np.float64), np.dtype(np.complex128))
"""NumPy's defaults. Where the tensor has another type, their bytes are never what was meant."""


class _DeviceCopy:
    """A driver's buffer, with the roles that it was allocated for."""

    def __init__(self, buffers: DeviceBuffers, shape: Shape, roles: list[Role]) -> None:
        self.buffers, self.buffer = buffers, buffers.allocate(shape, roles)
        self.info = roles[0].info
        self.roles = WeakKeyDictionary[PreparedModel, set[tuple[bool, int]]]()
        for model, is_input, position in roles:
            self.roles.setdefault(model, set()).add((is_input, position))

    def serves(self, role: Role) -> bool:
        return (role.is_input, role.position) in self.roles.get(role.model, ())

    def roles_with(self, role: Role) -> list[Role]:
        """The roles of one buffer must agree in quantization."""
        if (role.info.scale, role.info.zero_point) != (self.info.scale, self.info.zero_point):
            return [role]
        return [role, *(Role(model, *at) for model, places in self.roles.items() for at in places)]


class TensorBuffer:
    """One tensor's bytes. It starts as zeros, and any model may take it.

    A large one stays on the device while only runs use it. One that the script writes or reads
    between runs travels with each run, which costs less than a transfer of its own.
    """

    def __init__(self, dtype: np.dtype[Any], shape: Shape, device: object = None) -> None:
        """Scripts get one from a `CompiledModel`, or from `create_from_host_memory`."""
        self.dtype, self.shape, self._device = dtype, shape, device
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.is_large = stays_on_device(dtype, shape)
        self._host: Array | None = np.zeros(shape, dtype)
        """None while only the device has the content. Replaced, not changed, unless borrowed."""
        self._copy: _DeviceCopy | None = None
        self._is_on_device = self._is_borrowed = self._is_destroyed = False
        self._was_read = self._was_input = False
        """Both since the content was last set."""

    @classmethod
    def create_from_host_memory(cls, data_array: Array) -> Self:
        """A flat buffer over the array's own memory, which runs read and write."""
        if not _is_numeric(data_array) or not data_array.flags.c_contiguous:
            raise value_error("data_array must be a C-contiguous NumPy array of numbers")
        buffer = cls(data_array.dtype, (data_array.size,))
        buffer._host, buffer._is_borrowed = data_array.reshape(-1), True
        return buffer

    def write(self, data_array: Array) -> None:
        """Copies the array's bytes to the start of the buffer."""
        if not _is_numeric(data_array):
            raise value_error("data_array must be a NumPy array of numbers")
        self._check_access(data_array.dtype, data_array.nbytes)
        with raised_as(DriverRuntimeError):
            self.store(data_array.copy())

    def read(self, num_elements: int, output_dtype: DTypeLike) -> Array:
        """A flat copy of the buffer's first elements."""
        dtype = np.dtype(output_dtype)
        if num_elements < 0 or dtype.hasobject:
            raise value_error(f"cannot read {num_elements} elements of {dtype}")
        self._check_access(dtype, size := int(num_elements) * dtype.itemsize)
        with raised_as(DriverRuntimeError):
            content, self._was_read = _bytes_of(self.array()), True
        return content[:size].view(dtype).copy()

    def get_tensor_details(self) -> dict[str, Any]:
        return {"dtype": self.dtype.name, "shape": list(self.shape)}

    def destroy(self) -> None:
        self._host = self._copy = None
        self._is_destroyed = True

    # The rest is for `CompiledModel` and `run_on_buffers`.

    def check_usable(self) -> None:
        if self._is_destroyed:
            raise value_error("TensorBuffer has been destroyed")

    def array(self) -> Array:
        if self._host is None:
            if self._copy is None:
                raise runtime_error("the buffer has no content, since its last run failed")
            with located("the buffer's content"):
                self._host = self._copy.buffers.read(self._copy.buffer, self.dtype, self.shape)
        return self._host

    def store(self, array: Array) -> None:
        """Takes an array that nobody else changes, as the first of the buffer's bytes."""
        if array.nbytes > self.nbytes:
            raise runtime_error(f"the buffer has {self.nbytes} bytes, and needs {array.nbytes}")
        if self._is_borrowed or array.nbytes < self.nbytes:
            self._host = self.array() if self._is_borrowed else self.array().copy()
            _bytes_of(self._host)[: array.nbytes] = _bytes_of(array)
        elif array.dtype == self.dtype:
            self._host = array.reshape(self.shape)
        else:
            self._host = _bytes_of(array).view(self.dtype).reshape(self.shape)
        self._is_on_device = self._was_read = self._was_input = False

    def as_input(self, buffers: DeviceBuffers, role: Role) -> Array | DriverBuffer:
        """What the script wrote goes to the device once a second run takes it unchanged."""
        was_input, self._was_input = self._was_input, True
        if not (self._may_stay(buffers, role) and (self._is_on_device or was_input)):
            return self.array()
        if not (self._is_on_device and self._copy and self._copy.serves(role)):
            content = self.array()
            buffers.write(self._buffer_for(buffers, role), content)
            self._is_on_device = True
        return self._buffer_for(buffers, role)

    def as_target(self, buffers: DeviceBuffers, role: Role) -> DriverBuffer | None:
        """None if the script read the last result, since it will probably read the next."""
        if self._was_read or not self._may_stay(buffers, role):
            return None
        return self._buffer_for(buffers, role)

    def note_written_on_device(self) -> None:
        self._host, self._is_on_device, self._was_input = None, True, False

    def note_failure(self, was_target: bool) -> None:
        """The service may have gone, and only a run with no buffers waits for the next one."""
        if was_target or self._host is not None:
            self._host = None if was_target else self._host
            self._copy, self._is_on_device, self._was_input = None, False, False
        self._was_read = True

    def _may_stay(self, buffers: DeviceBuffers, role: Role) -> bool:
        return self.is_large and buffers.device is self._device and role.info.shape == self.shape

    def _buffer_for(self, buffers: DeviceBuffers, role: Role) -> DriverBuffer:
        """A new role needs a new buffer, which also serves the earlier ones."""
        if self._copy is None or not self._copy.serves(role):
            roles = self._copy.roles_with(role) if self._copy else [role]
            self._copy, self._is_on_device = _DeviceCopy(buffers, self.shape, roles), False
        return self._copy.buffer

    def _check_access(self, dtype: np.dtype[Any], size: int) -> None:
        self.check_usable()
        if dtype != self.dtype and dtype in _UNCONVERTED:
            raise value_error(f"Unsupported dtype: the buffer holds {self.dtype}, not {dtype}")
        if size > self.nbytes:
            raise runtime_error(f"{size} bytes are more than the buffer's {self.nbytes}")
        if dtype != self.dtype:
            message = f"the buffer holds {self.dtype}, so {dtype} is copied as raw bytes"
            warnings.warn(message, stacklevel=3)


def run_on_buffers(
    model: PreparedModel,
    stream: Stream,
    buffers: DeviceBuffers | None,
    inputs: Sequence[TensorBuffer],
    outputs: Sequence[tuple[int, TensorBuffer]],
) -> None:
    """`outputs` have their positions in the model. Without `buffers`, every tensor travels."""
    used, infos = [*inputs, *(buffer for _, buffer in outputs)], [*model.inputs, *model.outputs]
    if not (
        any(x.is_large for x in used) and all(is_known(x.shape) and all(x.shape) for x in infos)
    ):
        buffers = None
    targets: list[DriverBuffer | None] = [None] * len(model.outputs)
    written: list[TensorBuffer] = []
    try:
        sources = []
        for at, (buffer, info) in enumerate(zip(inputs, model.inputs, strict=True)):
            value = buffer.as_input(buffers, Role(model, True, at)) if buffers else buffer.array()
            is_array = isinstance(value, np.ndarray)
            sources.append(value.reshape(info.shape or ()) if is_array else value)
        if buffers:
            uses, takers = Counter(used), Counter(at for at, _ in outputs)
            for at, buffer in outputs:
                # On the device, a run cannot write a buffer that it reads, nor one output to two.
                if uses[buffer] == takers[at] == 1:
                    targets[at] = buffer.as_target(buffers, Role(model, False, at))
                    written += [buffer] if targets[at] else []
        if buffers and (written or not all(isinstance(each, np.ndarray) for each in sources)):
            results = buffers.run(model, sources, targets)
        else:
            results = [*stream.execute(sources)]
    except BaseException:
        for buffer in used:
            buffer.note_failure(buffer in written)
        raise
    for buffer in written:
        buffer.note_written_on_device()
    for at, buffer in outputs:
        if (result := results[at]) is not None:
            with located(f"output {model.outputs[at].name!r}"):
                buffer.store(result)


def _is_numeric(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind not in "OSU"


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
