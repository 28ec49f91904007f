"""Keeps a model off the GPU where the CPU would finish first."""

import hashlib
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from nndriver.backend.contract import DeviceType
from nndriver.backend.discovery import Backends
from nndriver.compiler import cost
from nndriver.errors import DriverError
from nndriver.formats.model import Model, TfliteSource
from nndriver.graph.validation import validate
from nndriver.interface import PreparedModel

_TRIAL_RUNS, _TRIAL_US = 30, 10_000
_REMEMBERED_MODELS = 4096

_Prepared = TypeVar("_Prepared", bound=PreparedModel)


@dataclass(frozen=True)
class Choice(Generic[_Prepared]):
    backends: Backends
    reason: str = ""
    """Why the others are left out."""
    prepared: _Prepared | None = None
    """On `backends`, if choosing needed that."""


class Chooser:
    """It remembers what it timed, so that every answer about a model is the same."""

    def __init__(self, backends: Backends) -> None:
        self._all = backends
        self._cpus = {n: each for n, each in backends.items() if each.device_type is DeviceType.CPU}
        self._cpu_us: dict[bytes, float | None] = {}
        self._lock = threading.Lock()

    def choose(self, model: Model, prepare: Callable[[Backends], _Prepared]) -> Choice[_Prepared]:
        first, valid = next(iter(self._all)), validate(model)
        if first in self._cpus or not self._cpus or not valid.likely_shapes_fit():
            return Choice(self._all)
        estimate = cost.estimate(valid, self._all[first])
        if estimate.cpu_floor_us > estimate.gpu_us:
            return Choice(self._all)

        needed_us, key = cost.GPU_MARGIN * estimate.gpu_us, _digest(model)
        if (self._cpu_us.get(key) or 0) * estimate.gpu_share > needed_us:
            return Choice(self._all)
        try:
            prepared = prepare(self._cpus)
        except DriverError:
            return Choice(self._all)
        # Blank inputs could keep a loop going.
        cpu_us = None if valid.callees else self._remembered_us(key, model, prepared)
        if (cpu_us or 0) * estimate.gpu_share > needed_us:
            return Choice(self._all)
        reason = f"the model is too small for it: about {estimate.gpu_us:.0f} µs there"
        if cpu_us is not None:
            reason += f", against {cpu_us * estimate.gpu_share:.0f} µs on the CPU"
        return Choice(self._cpus, reason, prepared)

    def _remembered_us(self, key: bytes, model: Model, prepared: PreparedModel) -> float | None:
        with self._lock:
            if key not in self._cpu_us:
                if len(self._cpu_us) >= _REMEMBERED_MODELS:
                    del self._cpu_us[next(iter(self._cpu_us))]
                self._cpu_us[key] = trial_us(model, prepared)
            return self._cpu_us[key]


def trial_us(model: Model, prepared: PreparedModel) -> float | None:
    """A typical run on zeros, or None where the model cannot run on those."""
    shapes = validate(model).likely()[0].shapes
    blanks = [
        np.zeros(shapes[index] or (), info.dtype)
        for index, info in zip(model.inputs, prepared.inputs, strict=True)
    ]
    samples: list[float] = []
    while len(samples) < 2 or (len(samples) < _TRIAL_RUNS and sum(samples) < _TRIAL_US):
        start = time.perf_counter()
        try:
            prepared.execute(blanks)
        except DriverError:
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
    return hashlib.sha256(content).digest() + f"{options}{model.batch}".encode()
