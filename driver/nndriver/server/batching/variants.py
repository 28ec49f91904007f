"""One model at several batch sizes, each compiled in the background once demand calls for it."""

import logging
import math
import threading
from functools import partial

from nndriver.backend.context import Guard, Terms
from nndriver.backend.contract import DeviceType
from nndriver.engine.prepared import LocalPreparedModel
from nndriver.engine.scheduler import Scheduler
from nndriver.errors import DriverError

SIGHTINGS = 16
"""Of a crowd, before it is worth a compilation."""
_USUAL_MOST_ROWS = 32
_MOST_INPUT_BYTES = 2**27
_LEAST_FILL = 0.75

_CLIENT = object()  # All variants together take one client's share of memory.
_one_at_a_time = Scheduler(1)

_log = logging.getLogger(__name__)


def uses_cpu(prepared: LocalPreparedModel) -> bool:
    return any(each.device_type is DeviceType.CPU for each in prepared.backends_in_use())


def batch_sizes(prepared: LocalPreparedModel, most: int | None) -> list[int]:
    """Those worth trying, in rising order. Whether rows are independent is proved later."""
    rows = prepared.usual_inputs
    if not rows or not all(shape and shape[0] == 1 for _, shape in rows):
        return []
    if most is None:  # A CPU gains more from running requests side by side.
        most = 1 if uses_cpu(prepared) else _USUAL_MOST_ROWS
    row_bytes = sum(math.prod(shape or ()) * dtype.itemsize for dtype, shape in rows)
    most = min(most, _MOST_INPUT_BYTES // max(row_bytes, 1))
    return sorted({most, *(2**power for power in range(most.bit_length()))} - {0, 1})


class Variants:
    def __init__(self, prepared: LocalPreparedModel, sizes: list[int], guard: Guard) -> None:
        self._prepared, self._guard = prepared, guard
        self._untried = sizes
        self._is_compiling = False
        self._sightings = 0
        self._lock = threading.Lock()
        self.models = {1: prepared}
        """By size. It is replaced whole, so it is read without a lock."""
        self.largest = 1
        self.uses_cpu = uses_cpu(prepared)

    def note_crowd(self, requests: int) -> None:
        untried = self._untried
        if untried and untried[0] < requests:
            with self._lock:
                self._sightings += 1
                if self._is_compiling or self._sightings < SIGHTINGS:
                    return
                self._is_compiling = True
            threading.Thread(None, self._grow, "nndriver-batches", [requests], daemon=True).start()

    def size_for(self, rows: int) -> int:
        """A larger batch is padded, and a smaller one leaves rows for the next."""
        sizes = [*self.models]
        below = max(size for size in sizes if size <= rows)
        above = min((size for size in sizes if size >= rows), default=below)
        return above if rows >= _LEAST_FILL * above or below == 1 else below

    def give_up(self) -> None:
        self._untried = []

    def _grow(self, requests: int) -> None:
        try:
            while fitting := [size for size in self._untried if size < requests]:
                self._untried = [size for size in self._untried if size != fitting[-1]]
                terms = Terms(_CLIENT, guard=self._guard)
                _one_at_a_time.run(terms, partial(self._add, fitting[-1]))
        except Exception as cause:
            # Without a proof there is no batch. Without memory, a smaller one may still fit.
            if not isinstance(cause, DriverError) or "EXHAUSTED" not in cause.status.name:
                self.give_up()
            _log.info("a model's requests are not batched: %s", cause)
        finally:
            self._sightings, self._is_compiling = 0, False

    def _add(self, size: int) -> None:
        self.models = self.models | {size: self._prepared.at_batch(size)}
        self.largest = max(self.models)
        _log.debug("model %d runs in batches of %d", self._prepared.serial, size)
