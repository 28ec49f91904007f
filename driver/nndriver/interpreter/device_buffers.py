"""The driver's buffers, and runs on them, alike in this process and through a service."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nndriver.backend.contract import DeviceTensor
from nndriver.backend.residency import on_host
from nndriver.client import device as client
from nndriver.client.hal_calls import RemoteBuffer
from nndriver.client.hal_requests import Argument, Request
from nndriver.client.prepared import RemotePreparedModel
from nndriver.client.session import Session
from nndriver.engine import buffers as engine
from nndriver.engine.device import LocalDevice
from nndriver.engine.prepared import LocalPreparedModel
from nndriver.errors import DriverError, ErrorStatus
from nndriver.interface import Device, PreparedModel, TensorInfo
from nndriver.model.types import Array, Shape
from nndriver.transport.memory import SharedMemory, aligned

_LOST = "a buffer is lost, since the service has restarted or this process has forked"

DriverBuffer = Any
"""The engine's `Buffer`, or a service's."""


class Role(NamedTuple):
    """One input or output of a prepared model. A buffer is allocated for its roles."""

    model: PreparedModel
    is_input: bool
    position: int

    @property
    def info(self) -> TensorInfo:
        return (self.model.inputs if self.is_input else self.model.outputs)[self.position]


class DeviceBuffers(ABC):
    """For models with no variables, whose tensors have known shapes and are not empty."""

    device: Device

    @abstractmethod
    def allocate(self, shape: Shape, roles: Sequence[Role]) -> DriverBuffer: ...

    @abstractmethod
    def write(self, buffer: DriverBuffer, array: Array) -> None:
        """Nobody may change the array afterwards."""

    @abstractmethod
    def read(self, buffer: DriverBuffer, dtype: np.dtype[Any], shape: Shape) -> Array: ...

    @abstractmethod
    def run(
        self,
        model: PreparedModel,
        inputs: Sequence[Array | DriverBuffer],
        targets: Sequence[DriverBuffer | None],
    ) -> list[Array | None]:
        """An output goes to its target, or is returned if it has none."""


def buffers_of(device: Device) -> DeviceBuffers:
    if isinstance(device, LocalDevice):
        return _LocalBuffers(device)
    assert isinstance(device, client.RemoteDevice)
    return _ServiceBuffers(device)


class _LocalBuffers(DeviceBuffers):
    def __init__(self, device: LocalDevice) -> None:
        self.device, self._scheduler = device, device.scheduler

    def allocate(self, shape: Shape, roles: Sequence[Role]) -> engine.Buffer:
        def translated(role: Role) -> engine.Role:
            assert isinstance(role.model, LocalPreparedModel)
            executable = role.model.request([]).model.executable
            return engine.Role(str(id(role.model)), executable, role.is_input, role.position)

        return engine.Buffer(shape, [*map(translated, roles)])

    def write(self, buffer: engine.Buffer, array: Array) -> None:
        buffer.keep(array)

    def read(self, buffer: engine.Buffer, dtype: np.dtype[Any], shape: Shape) -> Array:
        return on_host(buffer.value())

    def run(
        self,
        model: PreparedModel,
        inputs: Sequence[Array | engine.Buffer],
        targets: Sequence[engine.Buffer | None],
    ) -> list[Array | None]:
        def room(position: int, shape: Shape) -> DeviceTensor | None:
            return target.room(shape) if (target := targets[position]) else None

        assert isinstance(model, LocalPreparedModel)
        values: list[Any] = [x.value() if isinstance(x, engine.Buffer) else x for x in inputs]
        request = model.request(values)
        request.output_room = room
        pairs = [*zip(targets, self._scheduler.run(request), strict=True)]
        for target, result in pairs:
            if target:
                target.keep(result)
        return [None if target else on_host(result) for target, result in pairs]


class _ServiceBuffer(NamedTuple):
    remote: RemoteBuffer
    session: Session
    """After a restart, its token could name another buffer."""


class _ServiceBuffers(DeviceBuffers):
    def __init__(self, device: client.RemoteDevice) -> None:
        self.device = self._remote = device
        self._memory: SharedMemory | None = None
        """For the tensors of a run that are not in buffers."""

    def allocate(self, shape: Shape, roles: Sequence[Role]) -> _ServiceBuffer:
        inputs, outputs = list[client.Role](), list[client.Role]()
        for model, is_input, position in roles:
            assert isinstance(model, RemotePreparedModel)
            (inputs if is_input else outputs).append(client.Role(model, position))
            session = model.model.current().session
        return _ServiceBuffer(self._remote.allocate(shape, inputs, outputs), session)

    def write(self, buffer: _ServiceBuffer, array: Array) -> None:
        memory = SharedMemory(array.nbytes)
        np.copyto(np.ndarray(array.shape, array.dtype, memory.array), array)
        buffer.remote.copy_from(memory)

    def read(self, buffer: _ServiceBuffer, dtype: np.dtype[Any], shape: Shape) -> Array:
        buffer.remote.copy_to(memory := SharedMemory(math.prod(shape) * dtype.itemsize))
        return np.ndarray(shape, dtype, memory.array).copy()

    def run(
        self,
        model: PreparedModel,
        inputs: Sequence[Array | _ServiceBuffer],
        targets: Sequence[_ServiceBuffer | None],
    ) -> list[Array | None]:
        assert isinstance(model, RemotePreparedModel)
        infos, count = [*model.inputs, *model.outputs], len(inputs)
        arguments, tokens, end = list[Argument](), list[int](), 0
        for given, info in zip([*inputs, *targets], infos, strict=True):
            if isinstance(given, _ServiceBuffer):
                if given.session is not model.model.current().session:
                    raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, _LOST)
                tokens.append(given.remote.token)
                arguments.append(Argument(pool=len(tokens)))
            else:
                size = math.prod(info.shape or ()) * info.dtype.itemsize
                arguments.append(Argument(offset=end, length=size))
                end += aligned(size)
        if self._memory is None or self._memory.size < end:
            self._memory = SharedMemory(end)
        memory = self._memory

        def view(at: int) -> Array:
            info = infos[at]
            return np.ndarray(info.shape or (), info.dtype, memory.array, arguments[at].offset)

        for at, given in enumerate(inputs):
            if isinstance(given, np.ndarray):
                np.copyto(view(at), given)
        model.execute_request(Request(arguments[:count], arguments[count:], [memory, *tokens]))
        return [None if target else view(at).copy() for at, target in enumerate(targets, count)]
