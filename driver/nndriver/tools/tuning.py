"""Has the backends tune the graphs that preparing a model would give them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

from nndriver.backend.contract import Backend, Progress, TuningLevel, Workload
from nndriver.backend.discovery import Backends
from nndriver.compiler.choice import Chooser
from nndriver.compiler.executable import Executable
from nndriver.errors import only_driver_errors
from nndriver.formats.model import Model
from nndriver.graph.ir import Graph
from nndriver.model.types import Array


class _LazyWorkload(Workload):
    """Compiles its graph only when run, which happens only if prepare folds constants with it."""

    def __init__(self, backend: Backend, graph: Graph) -> None:
        self.backend, self.graph, self.has_run = backend, graph, False

    @cached_property
    def _workload(self) -> Workload:
        return self.backend.compile(self.graph)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        self.has_run = True
        return self._workload.run(inputs)


class _RecordingBackend:
    """Wraps a backend, and records the graphs that it is asked to compile."""

    def __init__(self, backend: Backend, log: list[_LazyWorkload]) -> None:
        self._backend, self._log = backend, log

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def compile(self, graph: Graph) -> Workload:
        self._log.append(_LazyWorkload(self._backend, graph))
        return self._log[-1]


def planned_graphs(model: Model, backends: Backends, half: bool) -> list[tuple[Backend, Graph]]:
    """The graphs that a run at the model's stated shapes would use, without compiling them."""
    log: list[_LazyWorkload] = []
    recorders = {
        name: cast(Backend, _RecordingBackend(each, log)) for name, each in backends.items()
    }
    Executable(model, recorders, half)
    return [(each.backend, each.graph) for each in log if not each.has_run]


def tune_model(
    model: Model,
    backends: Backends,
    half: bool,
    level: TuningLevel,
    progress: Progress,
    *,
    by_cost: bool = False,
) -> list[str]:
    """Tunes a model, and gives where results are kept. `by_cost` is as for `LocalDevice`."""
    places, finished, current = [], 0, 0

    def report(done: int, total: int) -> None:
        nonlocal current
        current = total
        progress(finished + done, finished + total)

    with only_driver_errors():
        if by_cost:
            choice = Chooser(backends).choose(model)
            backends = choice.backends
        for backend, graph in planned_graphs(model, backends, half):
            places.append(backend.tune(graph, level, report))
            finished, current = finished + current, 0
    return [place for place in dict.fromkeys(places) if place is not None]
