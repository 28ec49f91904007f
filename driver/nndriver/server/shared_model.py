"""A compiled model that all clients with the same content share."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import TypeVar

from nndriver.backend.context import Terms
from nndriver.backend.residency import Resident
from nndriver.compiler.plans import Stopwatch
from nndriver.engine.prepared import LocalPreparedModel
from nndriver.model.types import Array
from nndriver.server.batching.batcher import Batcher
from nndriver.server.monitoring import metrics
from nndriver.server.monitoring.dumps import Dumps
from nndriver.server.monitoring.watch import JobGuard

KEY_PREFIX = "sha256:"

_Outputs = TypeVar("_Outputs", bound=Sequence[Resident])


class SharedModel:
    """It is freed when nothing refers to it."""

    def __init__(
        self,
        digest: bytes,
        prepared: LocalPreparedModel,
        guard: JobGuard,
        batcher: Batcher | None,
        dumps: Dumps | None,
    ) -> None:
        self.digest = digest
        self.key = KEY_PREFIX + digest.hex()
        self.prepared = prepared
        self.guard = guard
        self.batcher = batcher
        if batcher:
            weakref.finalize(self, batcher.variants.give_up)
        self.dumps = dumps
        self._runs = count(1)

    def batcher_for(self, inputs: Sequence[Array | None]) -> Batcher | None:
        return self.batcher if self.batcher and self.prepared.are_usual(inputs) else None

    def execute(self, inputs: Sequence[Array | None], terms: Terms, name: str) -> list[Array]:
        """A run from the initial state, as the named model `name`. The inputs are checked."""
        terms.guard = self.guard
        run = partial(self.prepared.run, inputs, None)
        alone = partial(self.run_observed, inputs, run, None)
        if batcher := self.batcher_for(inputs):
            return metrics.timed(name, partial(batcher.run, terms, inputs, alone))
        return metrics.timed(name, partial(self.prepared.scheduler.run, terms, alone))

    def run_observed(
        self,
        inputs: Sequence[Resident | None],
        run: Callable[[Stopwatch | None], _Outputs],
        stopwatch: Stopwatch | None,
    ) -> _Outputs:
        """The inputs of a run that fails are dumped too."""
        if self.dumps is None:
            return run(stopwatch)
        prefix = f"{self.prepared.serial}_{next(self._runs)}"
        self.dumps.save(f"{prefix}_input", inputs)
        if self.dumps.profile:
            stopwatch = stopwatch or Stopwatch(True)
            stopwatch.per_kernel = True
        outputs = run(stopwatch)
        self.dumps.save(f"{prefix}_output", outputs)
        if self.dumps.profile and stopwatch:
            self.dumps.save_profile(prefix, stopwatch.kernels)
        return outputs
