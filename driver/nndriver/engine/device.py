"""The driver in this process: its backends and its scheduler. A service puts front ends on it."""

import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

from nndriver import budget
from nndriver.backend.contract import DeviceType
from nndriver.backend.discovery import Backends, begin_default_backends, start_backends
from nndriver.compiler.choice import Choice, Chooser
from nndriver.compiler.executable import Executable, whole_file
from nndriver.compiler.support import ask_backends
from nndriver.engine.capabilities import describe_driver
from nndriver.engine.model import LoadedModel
from nndriver.engine.prepared import LocalPreparedModel
from nndriver.engine.scheduler import Scheduler
from nndriver.engine.step_batches import StepBatches
from nndriver.errors import DriverError, ErrorStatus, only_driver_errors, require
from nndriver.forking import new_lock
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


class _Opened(NamedTuple):
    """What a device has once its backends have opened."""

    backends: Backends
    chooser: Chooser
    scheduler: Scheduler


class LocalDevice(Device):
    def __init__(
        self,
        backends: Backends | Callable[[], Backends],
        *,
        fp16_enabled: bool = False,
        by_cost: bool = False,
        concurrent_runs: int | None = None,
        max_batch: int | None = None,
    ) -> None:
        """`by_cost` keeps small models off a GPU. Without it, the order of `backends` is strict.

        If `backends` is a function, it is called when they are first needed.
        """
        allows_runs = concurrent_runs is None or concurrent_runs > 0
        require(allows_runs, f"at least 1 run must be allowed, not {concurrent_runs}")
        is_size = max_batch is None or (isinstance(max_batch, int) and max_batch > 0)
        require(is_size, f"max_batch must be 1 or more, not {max_batch!r}")
        self._given, self._by_cost, self._concurrent_runs = backends, by_cost, concurrent_runs
        self._opened: _Opened | None = None
        self._opening = new_lock()
        self._fp16_enabled, self._max_batch = fp16_enabled, max_batch
        self._prepared: weakref.WeakSet[LocalPreparedModel] = weakref.WeakSet()
        self._closed = False

    @property
    def scheduler(self) -> Scheduler:
        return self._finish_opening().scheduler

    def get_capabilities(self) -> Capabilities:
        return describe_driver(self._open_backends(), self._fp16_enabled)

    @rare_collections()
    def explain_support(self, model: Model, client: Hashable = None) -> list[OperationSupport]:
        with only_driver_errors(), _charging(model, client):
            choice, backends = self._choose(model, half=False), self._open_backends()
            answers = _explain(model, choice)
            for name in reversed([each for each in backends if each not in choice.backends]):
                own = ask_backends(validate(model), {name: backends[name]})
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
        validate(model)  # First, since a GPU may still be opening.
        backends = self._open_backends()
        if not self._by_cost:
            return Choice(backends)
        return self._finish_opening().chooser.choose(model, half)

    def _open_backends(self) -> Backends:
        if self._closed:
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the device has been closed")
        return self._finish_opening().backends

    def _finish_opening(self) -> _Opened:
        with self._opening:
            if self._opened is None:
                backends = self._given() if callable(self._given) else self._given
                on_cpu = next(iter(backends.values())).device_type is DeviceType.CPU
                runs = max(len(os.sched_getaffinity(0)) * on_cpu, _LEAST_CONCURRENT_RUNS)
                scheduler = Scheduler(self._concurrent_runs or runs)
                self._opened = _Opened(backends, Chooser(backends), scheduler)
            return self._opened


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
        begin_default_backends() if compute is None else start_backends(compute),
        fp16_enabled=fp16_enabled,
        by_cost=compute is None,
        max_batch=max_batch,
    )
