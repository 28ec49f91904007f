"""One model at several batch sizes, compiled in advance or once there is demand for them."""

import logging
import math
import threading
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from nndriver.backend.contract import RowPlaces
from nndriver.compiler.context import RunContext
from nndriver.compiler.executable import Executable
from nndriver.engine.monitor import Monitor
from nndriver.errors import OverLimit, detached
from nndriver.forking import new_lock
from nndriver.model.types import Array

DEMANDS_BEFORE_COMPILING = 16
_DEFAULT_LARGEST = 32
_MOST_INPUT_BYTES = 2**27
_LEAST_FILL = 0.75
RUNS_BEFORE_OVERLAPPING = 16
_QUICK_BATCH_NS, _QUICK_ROW_NS = 300_000, 50_000

CLIENT = object()  # All batch sizes together take one client's share of memory.
compiling = new_lock()  # One at a time, since each takes the interpreter from runs.

_log = logging.getLogger(__name__)


def sizes_worth_trying(executable: Executable, largest: int | None) -> list[int]:
    """In rising order. Whether the rows are independent is proved when one is compiled."""
    inputs = executable.usual_inputs
    if not inputs or not all(shape and shape[0] == 1 for _, shape in inputs):
        return []
    if largest is None:  # A CPU gains more from running requests side by side.
        largest = 1 if executable.uses_cpu() else _DEFAULT_LARGEST
    row_bytes = sum(math.prod(shape) * dtype.itemsize for dtype, shape in inputs)
    largest = min(largest, _MOST_INPUT_BYTES // max(row_bytes, 1))
    return sorted({largest, *(2**power for power in range(largest.bit_length()))} - {0, 1})


def run_rows(
    executable: Executable, rows: Sequence[Sequence[Array]], monitor: Monitor | None
) -> list[Array] | None:
    """The outputs of one batch, or None if it failed."""
    context, error = RunContext(), None
    if monitor:
        monitor.begin(context)
    try:
        return executable.run_rows(rows, context)
    except Exception as cause:
        error = detached(cause)
        return None
    finally:
        if monitor:
            monitor.end(context, error)


def by_row(outputs: Sequence[Array | RowPlaces], size: int) -> list[list[Array]]:
    """The outputs of each row of a batch, as views or as the places that they were written to."""
    rows: list[Any] = [
        each if isinstance(each, tuple) else each.reshape(size, len(each) // size, *each.shape[1:])
        for each in outputs
    ]
    return [*map(list, zip(*rows, strict=True))] or [[] for _ in range(size)]


class BatchSizes:
    def __init__(self, single: Executable, sizes: list[int], monitor: Monitor | None) -> None:
        self.executables = {1: single}
        """By size. It is replaced whole, so it is read without a lock."""
        self.largest = 1
        self.untried = sizes
        self.last_size = 1
        """How many requests the latest run had."""
        self.filling, self.running = threading.Lock(), threading.Lock()
        """One batch may collect its rows while the one before it runs."""
        self.is_worth_overlapping = False
        """Runs like the latest take so long that a second thread should fill the next batch. With
        quicker ones, two threads lose more by passing the GIL than the device gains.
        """
        self._times: dict[int, tuple[int, int]] = {}
        """For each size: its runs, and the least time of one, which no other thread held up."""
        self._monitor = monitor
        self._demands = 0

    def note_run(self, size: int, nanoseconds: int) -> None:
        runs, least = self._times.get(size, (0, nanoseconds))
        self._times[size] = runs, least = runs + 1, min(least, nanoseconds)
        is_slow = least > _QUICK_BATCH_NS + size * _QUICK_ROW_NS
        self.is_worth_overlapping = is_slow and runs >= RUNS_BEFORE_OVERLAPPING

    def note_demand(self, requests: int) -> None:
        """So many requests wait or run now. The scheduler's lock is held."""
        untried = self.untried
        if untried and untried[0] < requests:
            self._demands += 1
            if self._demands == DEMANDS_BEFORE_COMPILING:
                arguments = weakref.ref(self), requests
                threading.Thread(None, _grow, "nndriver-batches", arguments, daemon=True).start()

    def size_for(self, requests: int) -> int:
        """A larger batch is padded, and a smaller one leaves requests for the next."""
        sizes = [*self.executables]
        below = max(size for size in sizes if size <= requests)
        above = min((size for size in sizes if size >= requests), default=below)
        return above if requests >= _LEAST_FILL * above or below == 1 else below

    def compile_next(self, requests: float = math.inf, warms: bool = False) -> bool:
        """The largest size that so many requests would fill. False if there is none to try.

        `warms` also runs it once, so that no request pays for a first run.
        """
        with compiling:
            fitting = [size for size in self.untried if size < requests]
            if not fitting:
                self._demands = 0
                return False
            size = fitting[-1]
            self.untried = [each for each in self.untried if each != size]
            try:
                with self._monitor.compiling() if self._monitor else nullcontext():
                    executable = self.executables[1].at_batch(size, CLIENT)
                if warms:
                    self._warm(executable, size)
                self.executables = self.executables | {size: executable}
                self.largest = max(self.executables)
            except Exception as cause:
                # Without a proof there is no batch. Without memory, a smaller one may still fit.
                if not isinstance(cause, OverLimit):
                    self.untried = []
                _log.info("a model's requests are not run in batches of %d: %s", size, cause)
        return True

    def _warm(self, executable: Executable, size: int) -> None:
        usual = self.executables[1].usual_inputs or []
        zeros = [np.zeros(shape, dtype) for dtype, shape in usual]
        run_rows(executable, [zeros] * size, self._monitor)  # A good model may refuse zeros.


def _grow(sizes: weakref.ref[BatchSizes], requests: int) -> None:
    """It stops as soon as the model has been released."""
    while (alive := sizes()) and alive.compile_next(requests):
        del alive
