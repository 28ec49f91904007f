"""ANeuralNetworksDevice: each running service, and the runtime's own CPU."""

import hashlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from nndriver.backend.contract import DeviceType
from nndriver.errors import DriverError, require
from nndriver.hal.conversion import driver_model
from nndriver.hal.device import IDevice, PreparedModelCallback
from nndriver.hal.execution import IPreparedModel
from nndriver.hal.ndk.cpu import CpuModel, cpu
from nndriver.hal.registry import running_services
from nndriver.hal.types import (
    Capabilities,
    Model,
    OperandPerformance,
    OperandType,
    PerformanceInfo,
    PrepareModelConfig,
)
from nndriver.ndk_rules.compilation import check_device_list

Prepared = IPreparedModel | CpuModel


@dataclass(frozen=True)
class Caching:
    folder: Path
    key: bytes
    """What tells this part of a model from every other, on any device."""


class Device(ABC):
    def __init__(self, name: str, kind: DeviceType, build: str, capabilities: Capabilities) -> None:
        self._name, self._kind, self._build = name, kind, build
        self._capabilities = capabilities

    def getName(self) -> str:
        return self._name

    def getType(self) -> DeviceType:
        return self._kind

    def getVersion(self) -> str:
        return self._build

    @abstractmethod
    def _supported(self, model: Model) -> list[bool]: ...

    @abstractmethod
    def _prepare(
        self, model: Model, config: PrepareModelConfig, caching: Caching | None
    ) -> Prepared: ...


class _Cpu(Device):
    def __init__(self) -> None:
        one = PerformanceInfo(1.0, 1.0)  # Drivers state their figures relative to it.
        capabilities = Capabilities(
            one, one, [OperandPerformance(kind, one) for kind in OperandType], one, one
        )
        super().__init__("nnapi-reference", DeviceType.CPU, version("nndriver"), capabilities)

    def _supported(self, model: Model) -> list[bool]:
        return cpu().get_supported_operations(driver_model(model))

    def _prepare(
        self, model: Model, config: PrepareModelConfig, caching: Caching | None
    ) -> CpuModel:
        return CpuModel(model)


CPU = _Cpu()


class _Driver(Device):
    def __init__(self, name: str, hal: IDevice) -> None:
        super().__init__(name, hal.getType(), hal.getVersionString(), hal.getCapabilities())
        self.hal = hal
        self._cache_files = hal.getNumberOfCacheFilesNeeded()

    def _supported(self, model: Model) -> list[bool]:
        return self.hal.getSupportedOperations(model)

    def _prepare(
        self, model: Model, config: PrepareModelConfig, caching: Caching | None
    ) -> IPreparedModel:
        with ExitStack() as files:
            if caching is not None:
                with suppress(OSError):  # Without its cache, a model is only slower to prepare.
                    config = self._with_cache_files(config, caching, files)
            if prepared := self._from_cache(config):
                return prepared
            callback = PreparedModelCallback()
            self.hal.prepareModelWithConfig(model, config, callback)
            if prepared := callback.getPreparedModel():
                return prepared
        status = callback.getStatus()
        raise DriverError(status, f"{self._name} did not prepare its part: {status.name}")

    def _with_cache_files(
        self, config: PrepareModelConfig, caching: Caching, files: ExitStack
    ) -> PrepareModelConfig:
        identity = (caching.key, self._name, self._build, config.preference, config.priority)
        token = hashlib.sha256(repr(identity).encode()).digest()

        def opened(kind: str, number: int) -> int:
            path = caching.folder / f"{token.hex()}.{kind}{number}"
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            files.callback(os.close, descriptor)
            return descriptor

        return replace(
            config,
            modelCache=[opened("model", n) for n in range(self._cache_files.numModelCache)],
            dataCache=[opened("data", n) for n in range(self._cache_files.numDataCache)],
            cacheToken=token,
        )

    def _from_cache(self, config: PrepareModelConfig) -> IPreparedModel | None:
        if not any(os.fstat(each).st_size for each in config.modelCache + config.dataCache):
            return None
        callback = PreparedModelCallback()
        with suppress(DriverError):  # The callback has heard of it too.
            self.hal.prepareModelFromCache(
                config.deadlineNs, config.modelCache, config.dataCache, config.cacheToken, callback
            )
        return callback.getPreparedModel()


_drivers: dict[tuple[str, str], _Driver] = {}
"""By name and address. One connection to each, since priorities rank only a client's own models."""
_drivers_lock = threading.Lock()


def getDevices() -> list[Device]:
    """The services that are running now, by name, and then the CPU."""
    with _drivers_lock:
        running = running_services().items()
        for key, driver in list(_drivers.items()):
            if key not in running or not driver.hal.isAlive():
                del _drivers[key]
        for name, address in running - _drivers.keys():
            with suppress(DriverError):  # It has just gone.
                _drivers[name, address] = _Driver(name, IDevice(address))
        return [*(_drivers[key] for key in sorted(_drivers)), CPU]


def check_devices(devices: Sequence[Device]) -> None:
    require(all(isinstance(each, Device) for each in devices), "expected devices from getDevices")
    check_device_list(devices)
