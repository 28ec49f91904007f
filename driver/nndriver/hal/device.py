"""The HAL's IDevice and IBuffer, as proxies of a service."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, Self

from nndriver.backend.contract import DeviceType
from nndriver.client.device import RemoteDevice, Role, connect
from nndriver.client.hal_calls import RemoteBuffer
from nndriver.client.prepared import RemotePreparedModel
from nndriver.errors import DriverError, ErrorStatus, as_driver_error, require
from nndriver.hal import registry
from nndriver.hal.conversion import check_hints, driver_model, pooled_constants
from nndriver.hal.execution import IPreparedModel
from nndriver.hal.extension import described
from nndriver.hal.proxy import Liveness, Proxy
from nndriver.hal.types import (
    BufferDesc,
    BufferRole,
    Capabilities,
    Extension,
    Memory,
    Model,
    NumberOfCacheFiles,
    OperandPerformance,
    OperandType,
    PerformanceInfo,
    PrepareModelConfig,
)
from nndriver.transport.hal_cache import CacheFiles

_log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 0.05


class IPreparedModelCallback(Protocol):
    def notify(self, status: ErrorStatus, preparedModel: IPreparedModel | None) -> None:
        """Called once, with a model only if the status is NONE."""


class PreparedModelCallback:
    """An IPreparedModelCallback to wait on."""

    def __init__(self) -> None:
        self._outcome: Future[tuple[ErrorStatus, IPreparedModel | None]] = Future()

    def notify(self, status: ErrorStatus, preparedModel: IPreparedModel | None) -> None:
        self._outcome.set_result((status, preparedModel))

    def getStatus(self) -> ErrorStatus:
        return self._outcome.result()[0]

    def getPreparedModel(self) -> IPreparedModel | None:
        return self._outcome.result()[1]


class IBuffer(Proxy[RemoteBuffer]):
    def copyFrom(self, src: Memory, dimensions: Sequence[int] = ()) -> None:
        self._remote.copy_from(src, tuple(dimensions))

    def copyTo(self, dst: Memory) -> None:
        self._remote.copy_to(dst)


@dataclass(frozen=True)
class DeviceBuffer:
    buffer: IBuffer
    token: int


class IDevice(Proxy[RemoteDevice]):
    BYTE_SIZE_OF_CACHE_TOKEN = 32
    MAX_NUMBER_OF_CACHE_FILES = 32

    def __init__(self, address: str, timeout: float = 10, *, shared_memory: bool = True) -> None:
        remote = connect(address, timeout, shared_memory=shared_memory, reconnect=0)
        super().__init__(remote, Liveness())
        self._remote.link_to_death(self._life.end)

    def getCapabilities(self) -> Capabilities:
        figures = self._remote.get_capabilities().performance
        info = {name: PerformanceInfo(each.time, each.power) for name, each in figures.items()}
        by_type = [OperandPerformance(k, info[k.name]) for k in OperandType if k.name in info]
        return Capabilities(
            info["relaxed_scalar"], info["relaxed_tensor"], by_type, info["IF"], info["WHILE"]
        )

    def getVersionString(self) -> str:
        return self._remote.get_capabilities().build

    def getType(self) -> DeviceType:
        return self._remote.get_capabilities().device_type

    def getSupportedExtensions(self) -> list[Extension]:
        return [*map(described, self._remote.get_capabilities().extensions)]

    def getNumberOfCacheFilesNeeded(self) -> NumberOfCacheFiles:
        return NumberOfCacheFiles(*self._remote.get_capabilities().cache_files)

    def getSupportedOperations(self, model: Model) -> list[bool]:
        return self._remote.get_supported_operations(driver_model(model))

    def prepareModel(
        self,
        model: Model,
        preference: int,
        priority: int,
        deadlineNs: int,
        modelCache: Sequence[int],
        dataCache: Sequence[int],
        token: bytes,
        callback: IPreparedModelCallback,
    ) -> None:
        config = PrepareModelConfig(
            preference, priority, deadlineNs, list(modelCache), list(dataCache), token
        )
        self.prepareModelWithConfig(model, config, callback)

    def prepareModelWithConfig(
        self, model: Model, config: PrepareModelConfig, callback: IPreparedModelCallback
    ) -> None:
        def start() -> Future[RemotePreparedModel]:
            check_hints(config.compilationHints, config.extensionNameToPrefix)
            files = CacheFiles(config.cacheToken, config.modelCache, config.dataCache)
            return self._remote.prepare_in_background(
                driver_model(model),
                preference=config.preference,
                priority=config.priority,
                deadline_ns=config.deadlineNs,
                cache=files if files.model or files.data else None,
            )

        _prepare(self._life, start, model, callback)

    def prepareModelFromCache(
        self,
        deadlineNs: int,
        modelCache: Sequence[int],
        dataCache: Sequence[int],
        token: bytes,
        callback: IPreparedModelCallback,
    ) -> None:
        files = CacheFiles(token, modelCache, dataCache)
        _prepare(
            self._life,
            lambda: self._remote.prepare_from_cache(files, deadline_ns=deadlineNs),
            None,
            callback,
        )

    def allocate(
        self,
        desc: BufferDesc,
        preparedModels: Sequence[IPreparedModel | None],
        inputRoles: Sequence[BufferRole],
        outputRoles: Sequence[BufferRole],
    ) -> DeviceBuffer:
        def role(each: BufferRole) -> Role:
            require(
                0 <= each.modelIndex < len(preparedModels),
                f"a role names model {each.modelIndex}, but there are {len(preparedModels)}",
            )
            model = preparedModels[each.modelIndex]
            remote = None if model is None else model._target
            return Role(remote, each.ioIndex, each.probability)

        buffer = self._remote.allocate(
            tuple(desc.dimensions), [*map(role, inputRoles)], [*map(role, outputRoles)]
        )
        return DeviceBuffer(IBuffer(buffer, self._life), buffer.token)

    def isAlive(self) -> bool:
        return self._life.is_alive

    def linkToDeath(self, recipient: Callable[[], None]) -> None:
        """`recipient` is called once, on another thread, when the service goes."""
        self._life.link(recipient)

    def unlinkToDeath(self, recipient: Callable[[], None]) -> None:
        self._life.unlink(recipient)

    def close(self) -> None:
        """Frees all that was made through this proxy. No recipient is called."""
        self._life.is_alive = False
        self._target.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _prepare(
    life: Liveness,
    start: Callable[[], Future[RemotePreparedModel]],
    model: Model | None,
    callback: IPreparedModelCallback,
) -> None:
    require(callback is not None, "there is no callback")
    try:
        preparing = start()
    except Exception as error:
        callback.notify(as_driver_error(error).status, None)
        raise
    constants = [] if model is None else pooled_constants(model)

    def notify(done: Future[RemotePreparedModel]) -> None:
        try:
            remote = done.result()
        except Exception as error:
            _log.warning("a model was not prepared: %s", error)  # A callback takes no message.
            callback.notify(as_driver_error(error).status, None)
        else:
            callback.notify(ErrorStatus.NONE, IPreparedModel(remote, life, constants))

    preparing.add_done_callback(notify)


def getService(name: str, timeout: float = 10) -> IDevice:
    """The service of that name, waiting up to `timeout` seconds for it to start."""
    deadline = time.monotonic() + timeout
    while (address := registry.address_of(name)) is None:
        if time.monotonic() >= deadline:
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE,
                f"no service is named {name}; start one with: nndriver serve -n {name}",
            )
        time.sleep(_LOOKUP_SECONDS)
    return IDevice(address)
