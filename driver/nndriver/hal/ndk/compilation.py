"""ANeuralNetworksCompilation."""

import os
from collections.abc import Sequence
from pathlib import Path

from nndriver.errors import DriverError, require
from nndriver.hal.device import IDevice
from nndriver.hal.ndk.cpu import boot_clock
from nndriver.hal.ndk.devices import CPU, Caching, Device, check_devices, getDevices
from nndriver.hal.ndk.model import Model
from nndriver.hal.ndk.plan import Step, plan, warn_of_fallback
from nndriver.hal.ndk.results import require_state, with_result_code
from nndriver.hal.types import ExecutionPreference, PrepareModelConfig, Priority

_LATEST_NS = 2**63 - 1


def deadline_after(duration_ns: int) -> int:
    """A duration of 0 is no limit."""
    return min(boot_clock() + duration_ns, _LATEST_NS) if duration_ns else -1


class Compilation:
    @with_result_code()
    def __init__(self, model: Model, devices: Sequence[Device] | None = None) -> None:
        """With `devices`, only those are used, and nothing falls back to the CPU."""
        model._finished()
        if devices is not None:
            check_devices(devices)
        self._model = model
        self._devices = None if devices is None else list(devices)
        self._config = PrepareModelConfig()
        self._timeout_ns = 0
        self._caching: Caching | None = None
        self._steps: list[Step] = []

    @with_result_code()
    def setPreference(self, preference: int) -> None:
        self._check_open()
        require(preference in tuple(ExecutionPreference), f"unknown preference {preference!r}")
        self._config.preference = int(preference)

    @with_result_code()
    def setPriority(self, priority: int) -> None:
        self._check_open()
        require(priority in tuple(Priority), f"unknown priority {priority!r}")
        self._config.priority = int(priority)

    @with_result_code()
    def setTimeout(self, duration: int) -> None:
        self._check_open()
        self._check_timeout(duration)
        self._timeout_ns = duration

    @with_result_code()
    def setCaching(self, cacheDir: str | os.PathLike[str], token: bytes) -> None:
        self._check_open()
        size = IDevice.BYTE_SIZE_OF_CACHE_TOKEN
        require(len(token) == size, f"a cache token has {size} bytes, not {len(token)}")
        self._caching = Caching(Path(cacheDir), bytes(token))

    @with_result_code()
    def finish(self) -> None:
        self._check_open()
        self._config.deadlineNs = deadline_after(self._timeout_ns)
        devices = self._devices or getDevices()
        steps = plan(self._model, devices, self._config.preference, self._may_fall_back)
        for step in steps:
            self._prepare(step)
        self._steps = steps

    @property
    def placement(self) -> list[str]:
        """The device of each operation, in the order that they were added."""
        names = {p: step.device.getName() for step in self._finished() for p in step.positions}
        return [names[position] for position in self._model._run_positions]

    @property
    def _may_fall_back(self) -> bool:
        return self._devices is None

    def _prepare(self, step: Step) -> None:
        caching = self._caching
        if caching is not None:
            caching = Caching(caching.folder, caching.key + repr(step.positions).encode())
        try:
            step.prepared = step.device._prepare(step.model, self._config, caching)
        except DriverError as error:
            if not self._may_fall_back or step.device is CPU:
                raise
            warn_of_fallback(step.device, error)
            step.leave_to_cpu()

    def _finished(self) -> list[Step]:
        require_state(self._steps, "the compilation is not finished")
        return self._steps

    def _check_open(self) -> None:
        require_state(not self._steps, "the compilation is finished")

    def _check_one_device(self, feature: str) -> None:
        require(len(self._devices or ()) == 1, f"{feature} needs a compilation for one device")

    def _check_timeout(self, duration: int) -> None:
        self._check_one_device("a timeout")
        require(duration >= 0, "a duration cannot be negative")
