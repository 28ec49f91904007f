"""ANeuralNetworksCompilation."""

import os
from collections.abc import Sequence
from pathlib import Path

from nndriver.errors import DriverError
from nndriver.hal.ndk.cpu import boot_clock
from nndriver.hal.ndk.devices import CPU, Caching, Device, check_devices, getDevices
from nndriver.hal.ndk.model import Model
from nndriver.hal.ndk.plan import Step, plan, warn_of_fallback
from nndriver.hal.types import PrepareModelConfig
from nndriver.ndk_rules.compilation import LONGEST_NS, CompilationBuilder
from nndriver.ndk_rules.results import with_result_code


def deadline_after(duration_ns: int) -> int:
    """A duration of 0 is no limit."""
    return min(boot_clock() + duration_ns, LONGEST_NS) if duration_ns else -1


class Compilation:
    @with_result_code()
    def __init__(self, model: Model, devices: Sequence[Device] | None = None) -> None:
        """With `devices`, only those are used, and nothing falls back to the CPU."""
        if devices is not None:
            check_devices(devices)
        self._builder = CompilationBuilder(model._builder, devices)
        self._model = model
        self._devices = None if devices is None else list(devices)
        self._caching: Caching | None = None
        self._steps: list[Step] = []

    @with_result_code()
    def setPreference(self, preference: int) -> None:
        self._builder.set_preference(preference)

    @with_result_code()
    def setPriority(self, priority: int) -> None:
        self._builder.set_priority(priority)

    @with_result_code()
    def setTimeout(self, duration: int) -> None:
        self._builder.set_timeout(duration)

    @with_result_code()
    def setCaching(self, cacheDir: str | os.PathLike[str], token: bytes) -> None:
        self._builder.check_caching(token)
        self._caching = Caching(Path(cacheDir), bytes(token))

    @with_result_code()
    def finish(self) -> None:
        settings = self._builder
        settings.check_open()
        config = PrepareModelConfig(
            int(settings.preference), int(settings.priority), deadline_after(settings.timeout_ns)
        )
        devices = self._devices or getDevices()
        steps = plan(self._model, devices, config.preference, self._may_fall_back)
        for step in steps:
            self._prepare(step, config)
        self._steps = steps
        settings.finish()

    @property
    def placement(self) -> list[str]:
        """The device of each operation, in the order that they were added."""
        self._builder.check_finished()
        names = {p: step.device.getName() for step in self._steps for p in step.positions}
        return [names[position] for position in self._model._builder.run_positions]

    @property
    def _may_fall_back(self) -> bool:
        return self._devices is None

    def _prepare(self, step: Step, config: PrepareModelConfig) -> None:
        caching = self._caching
        if caching is not None:
            caching = Caching(caching.folder, caching.key + repr(step.positions).encode())
        try:
            step.prepared = step.device._prepare(step.model, config, caching)
        except DriverError as error:
            if not self._may_fall_back or step.device is CPU:
                raise
            warn_of_fallback(step.device, error)
            step.leave_to_cpu()
