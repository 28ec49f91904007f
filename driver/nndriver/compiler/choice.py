"""Keeps a model off the GPU where the CPU would finish first."""

import hashlib
import statistics
import time
from dataclasses import dataclass, field, replace

import numpy as np

from nndriver.backend.contract import DeviceType
from nndriver.backend.discovery import Backends
from nndriver.compiler import cost
from nndriver.compiler.context import RunContext
from nndriver.compiler.executable import Executable
from nndriver.compiler.support import Failures
from nndriver.errors import DriverError
from nndriver.forking import new_lock
from nndriver.formats.model import Model, TfliteSource
from nndriver.graph.validation import validate

_TRIAL_RUNS, _TRIAL_US = 30, 10_000
_REMEMBERED_MODELS = 4096


@dataclass(frozen=True)
class Choice:
    backends: Backends
    reason: str = ""
    """Why the others are left out."""
    executable: Executable | None = None
    """On `backends`, if choosing needed that."""
    declined: Failures = field(default_factory=dict)
    """Operations that a backend takes, and that would be slower there."""


class Chooser:
    """Picks the CPU or the GPU for a model. Timings are kept, so that the answer never changes."""

    def __init__(self, backends: Backends) -> None:
        self._all = backends
        self._cpus = {n: each for n, each in backends.items() if each.device_type is DeviceType.CPU}
        self._cpu_us: dict[bytes, float | None] = {}
        self._lock = new_lock()

    def choose(self, model: Model, half: bool = False) -> Choice:
        first, valid = next(iter(self._all)), validate(model)
        if first in self._cpus or not self._cpus or not valid.likely_shapes_fit():
            return Choice(self._all)
        estimate = cost.estimate(valid, self._all[first], next(iter(self._cpus.values())))
        declined = {(at, first): why for at, why in estimate.not_worth_crossing.items()}
        on_gpu = Choice(self._all, declined=declined)
        if estimate.cpu_floor_us > estimate.gpu_us:
            return on_gpu

        needed_us, key = cost.GPU_MARGIN * estimate.gpu_us, _digest(model)
        if (self._cpu_us.get(key) or 0) * estimate.gpu_share > needed_us:
            return on_gpu
        try:
            executable = Executable(model, self._cpus, half)
        except DriverError:
            return on_gpu
        # Blank inputs could keep a loop going.
        cpu_us = None if valid.callees else self._remembered_us(key, model, executable)
        if (cpu_us or 0) * estimate.gpu_share > needed_us:
            return on_gpu
        reason = f"the model is too small for it: about {estimate.gpu_us:.0f} µs there"
        if not estimate.gpu_us and declined:
            reason = "the parts that it could take are too small for it, once they have crossed"
        elif cpu_us is not None:
            reason += f", against {cpu_us * estimate.gpu_share:.0f} µs on the CPU"
        return Choice(self._cpus, reason, executable)

    def _remembered_us(self, key: bytes, model: Model, executable: Executable) -> float | None:
        with self._lock:
            if key not in self._cpu_us:
                if len(self._cpu_us) >= _REMEMBERED_MODELS:
                    del self._cpu_us[next(iter(self._cpu_us))]
                self._cpu_us[key] = trial_us(model, executable)
            return self._cpu_us[key]


def trial_us(model: Model, executable: Executable) -> float | None:
    """A typical run on zeros, or None where the model cannot run on those."""
    shapes = validate(model).likely()[0].shapes
    blanks = [
        np.full(shapes[index] or (), b"" if info.dtype.hasobject else 0, info.dtype)
        for index, info in zip(model.inputs, executable.inputs, strict=True)
    ]
    samples: list[float] = []
    while len(samples) < 2 or (len(samples) < _TRIAL_RUNS and sum(samples) < _TRIAL_US):
        start = time.perf_counter()
        try:
            executable.run(blanks, RunContext())
        except Exception:  # Zeros are not legal for every model.
            return None
        samples.append((time.perf_counter() - start) * 1e6)
    return statistics.median_low(samples)


def _digest(model: Model) -> bytes:
    """By content, since a service reads the model anew for each call."""
    source = model.source
    if isinstance(source, TfliteSource):
        content, options = source.content, repr(replace(source, content=b""))
    else:
        content, options = source.SerializeToString(deterministic=True), ""
    return hashlib.sha256(content).digest() + f"{options}{model.batch}{model.wiring}".encode()
