"""The driver in this process: its backends and its scheduler. A service puts front ends on it."""

import os
import weakref
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from nndriver import budget
from nndriver.backend.contract import DeviceType
from nndriver.backend.discovery import Backends, start_backends
from nndriver.compiler.choice import Choice, Chooser
from nndriver.compiler.executable import Executable, whole_file
from nndriver.compiler.support import ask_backends
from nndriver.engine.capabilities import describe_driver
from nndriver.engine.model import LoadedModel
from nndriver.engine.prepared import LocalPreparedModel
from nndriver.engine.scheduler import Scheduler
from nndriver.engine.step_batches import StepBatches
from nndriver.errors import DriverError, ErrorStatus, only_driver_errors, require
from nndriver.formats.model import Model
from nndriver.garbage import rare_collections
from nndriver.graph.rewiring import rewired
from nndriver.graph.validation import validate
from nndriver.interface import (
    Capabilities,
    Device,
    OperationSupport,
    Priority,
    level_of,
)
from nndriver.model.types import Array
from nndriver.model.wiring import Feedback, Wiring

# A GPU overlaps only a few runs. More would wait in its backend, where priority does not count.
_LEAST_CONCURRENT_RUNS = 4


def _charging(model: Model, client: Hashable) -> AbstractContextManager[None]:
    size = model.charge.size if isinstance(model, Model) else 0
    return budget.charging(budget.Account(size, client))


def _explain(model: Model, choice: Choice) -> list[OperationSupport]:
    valid, whole = validate(model), whole_file(model, choice.backends)
    if whole and (name := ask_backends(*whole)[0].backend):
        return [OperationSupport(each.type, name, {}) for each in model.main.operations]
    return ask_backends(valid, choice.backends, choice.declined)


class LocalDevice(Device):
    def __init__(
        self,
        backends: Backends,
        *,
        fp16_enabled: bool = False,
        by_cost: bool = False,
        concurrent_runs: int | None = None,
        max_batch: int | None = None,
    ) -> None:
        """`by_cost` keeps small models off a GPU. Without it, the order of `backends` is strict."""
        if concurrent_runs is None:
            on_cpu = next(iter(backends.values())).device_type is DeviceType.CPU
            concurrent_runs = max(len(os.sched_getaffinity(0)) * on_cpu, _LEAST_CONCURRENT_RUNS)
        require(concurrent_runs > 0, f"at least 1 run must be allowed, not {concurrent_runs}")
        is_size = max_batch is None or (isinstance(max_batch, int) and max_batch > 0)
        require(is_size, f"max_batch must be 1 or more, not {max_batch!r}")
        self.scheduler = Scheduler(concurrent_runs)
        self._backends = backends
        self._chooser = Chooser(backends) if by_cost else None
        self._fp16_enabled, self._max_batch = fp16_enabled, max_batch
        self._prepared: weakref.WeakSet[LocalPreparedModel] = weakref.WeakSet()
        self._closed = False

    def get_capabilities(self) -> Capabilities:
        return describe_driver(self._open_backends(), self._fp16_enabled)

    @rare_collections()
    def explain_support(self, model: Model, client: Hashable = None) -> list[OperationSupport]:
        with only_driver_errors(), _charging(model, client):
            choice = self._choose(model, half=False)
            answers = _explain(model, choice)
            for name in reversed([each for each in self._backends if each not in choice.backends]):
                own = ask_backends(validate(model), {name: self._backends[name]})
                answers = [
                    replace(answer, refusals={name: choice.reason} | its.refusals | answer.refusals)
                    for answer, its in zip(answers, own, strict=True)
                ]
            return answers

    @rare_collections()
    def prepare(
        self,
        model: Model,
        *,
        half: bool = False,
        priority: int = Priority.MEDIUM,
        feedback: Feedback = False,
        outputs: Sequence[str] | None = None,
    ) -> LocalPreparedModel:
        priority = level_of(Priority, priority)
        with only_driver_errors():
            model = rewired(model, Wiring.of(feedback, outputs))
        loaded = LoadedModel(self.compile(model, half))
        loaded.steps = StepBatches.if_worthwhile(loaded.executable, self._max_batch)
        prepared = LocalPreparedModel(loaded, self.scheduler, priority)
        self._prepared.add(prepared)
        return prepared

    @rare_collections()
    def compile(self, model: Model, half: bool = False, client: Hashable = None) -> Executable:
        """`client` is charged for its memory."""
        with only_driver_errors(), _charging(model, client):
            half = half or (self._fp16_enabled and isinstance(model, Model) and model.relaxed)
            choice = self._choose(model, half)
            return choice.executable or Executable(model, choice.backends, half, choice.declined)

    def close(self) -> None:
        self._closed = True
        for prepared in list(self._prepared):
            prepared.release()

    def _host_bytes(self, size: int) -> Array | None:
        for backend in self._open_backends().values():
            if (memory := backend.pinned_bytes(size)) is not None:
                memory.fill(0)
                return memory
        return None

    def _choose(self, model: Model, half: bool) -> Choice:
        backends = self._open_backends()
        if self._chooser is None:
            return Choice(backends)
        return self._chooser.choose(model, half)

    def _open_backends(self) -> Backends:
        if self._closed:
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the device has been closed")
        return self._backends


@rare_collections()
def open_device(
    compute: str | Sequence[str] | None = None,
    *,
    fp16_enabled: bool = False,
    max_batch: int | None = None,
) -> Device:
    """Starts the driver in this process. `compute` lists the only backends to use, best first.

    `fp16_enabled` runs in half precision the models that are marked as tolerating it.
    `max_batch` is the most streams whose steps run as one: by default 32 on a GPU, and otherwise 1.
    """
    return LocalDevice(
        start_backends(compute),
        fp16_enabled=fp16_enabled,
        by_cost=compute is None,
        max_batch=max_batch,
    )
