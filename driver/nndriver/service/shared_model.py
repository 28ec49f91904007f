"""A compiled model that all clients with the same content share."""

import weakref
from collections.abc import Sequence
from functools import partial
from itertools import count

from nndriver.model.types import Array
from nndriver.runtime.prepared import LocalPreparedModel
from nndriver.runtime.terms import Terms
from nndriver.service import metrics
from nndriver.service.batching.batcher import Batcher
from nndriver.service.watch import JobGuard

KEY_PREFIX = "sha256:"


class SharedModel:
    """It is freed when nothing refers to it."""

    def __init__(
        self, digest: bytes, prepared: LocalPreparedModel, guard: JobGuard, batcher: Batcher | None
    ) -> None:
        self.digest = digest
        self.key = KEY_PREFIX + digest.hex()
        self.prepared = prepared
        self.guard = guard
        self.batcher = batcher
        if batcher:
            weakref.finalize(self, batcher.variants.give_up)
        self.runs = count(1)
        """Numbers the dumps of runs that no session's handle does."""

    def batcher_for(self, inputs: Sequence[Array | None]) -> Batcher | None:
        return self.batcher if self.batcher and self.batcher.variants.fits(inputs) else None

    def execute(self, inputs: Sequence[Array | None], terms: Terms, name: str) -> list[Array]:
        """A run from the initial state, as the named model `name`. The inputs are checked."""
        terms.guard = self.guard
        alone = partial(self.prepared.run, inputs, None, None)
        if batcher := self.batcher_for(inputs):
            return metrics.timed(name, partial(batcher.run, terms, inputs, alone))
        return metrics.timed(name, partial(self.prepared.scheduler.run, terms, alone))
