"""A compiled model that all clients with the same content share."""

from functools import partial
from itertools import count

from nndriver.model.types import Array
from nndriver.runtime.interface import Inputs
from nndriver.runtime.prepared import LocalPreparedModel
from nndriver.runtime.terms import Terms
from nndriver.service import metrics
from nndriver.service.watch import JobGuard

KEY_PREFIX = "sha256:"


class SharedModel:
    """It is freed when nothing refers to it."""

    def __init__(self, digest: bytes, prepared: LocalPreparedModel, guard: JobGuard) -> None:
        self.digest = digest
        self.key = KEY_PREFIX + digest.hex()
        self.prepared = prepared
        self.guard = guard
        self.runs = count(1)
        """Numbers the dumps of runs that no session's handle does."""

    def execute(self, inputs: Inputs, terms: Terms, name: str) -> list[Array]:
        """A run from the initial state, as the named model `name`. The inputs are checked."""
        terms.guard = self.guard
        run = partial(self.prepared.run, inputs, None, None)
        return metrics.timed(name, partial(self.prepared.scheduler.run, terms, run))
