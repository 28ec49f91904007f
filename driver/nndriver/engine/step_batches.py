"""Runs the steps of one model's concurrent streams as batches, each stream in a row of its own."""

import logging
import math
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, Self

from nndriver.compiler.context import RunContext
from nndriver.compiler.executable import Executable
from nndriver.engine import batch_sizes
from nndriver.engine.monitor import Monitor
from nndriver.engine.state import StreamState
from nndriver.engine.state_rows import StateRows, Step
from nndriver.errors import DriverError, OverLimit, detached
from nndriver.forking import new_lock
from nndriver.model.types import Array

LEAST_STREAMS = 3
"""Fewer overlap as separate runs."""
MISFITS_BEFORE_REGROUPING = 16
_LEAST_FILL = 0.25
_LEAST_WAIT_SECONDS, _MOST_WAIT_SECONDS = 200e-6, 5e-3
_MOST_ROUNDS_WITHOUT_WAITING = 16

_log = logging.getLogger(__name__)

Steps = Mapping[StreamState, Step]
Outputs = dict[StreamState, list[Array]]


class StepBatches:
    """Decides which streams share rows. A round, from waiting to `run`, holds `running`."""

    def __init__(self, single: Executable, sizes: list[int], monitor: Monitor | None) -> None:
        self.executables: dict[int, Executable] = {}
        """By size. It is replaced whole, so it is read without a lock."""
        self.untried = sizes
        self.running = new_lock()
        self.groups = weakref.WeakSet[StateRows]()
        self._single, self._monitor = single, monitor
        self._demands = self._most_demand = self._misfits = 0
        self._pause = self._rounds_without_waiting = 0
        """The length of the latest pause in waiting, and what is left of it."""
        self._streams = 0
        """How many had a step at once, the last time that was noted."""
        self.awaited: set[int] = set()
        """The `id` of each stream of the last round whose next step has not come.

        A stream that has just been answered usually asks again at once. Without waiting for it,
        streams would settle into two halves that take turns, each at the cost of all the rows.
        """
        self.wait_seconds = 0.0
        """How long a further step is worth waiting for."""
        self._all_arrived = new_lock()
        """Released to wake the thread that waits for them."""

    @classmethod
    def if_worthwhile(
        cls, single: Executable, largest: int | None, monitor: Monitor | None = None
    ) -> Self | None:
        sizes = batch_sizes.sizes_worth_trying(single, largest) if single.is_stateful else []
        sizes = [size for size in sizes if size >= LEAST_STREAMS]
        return cls(single, sizes, monitor) if sizes else None

    def note_demand(self, streams: int) -> None:
        """So many steps wait or run now. The scheduler's lock is held."""
        self._streams = streams
        if streams < LEAST_STREAMS or not self.untried:
            return
        if _fitting([*self.untried, *self.executables], streams) in self.executables:
            return
        self._demands, self._most_demand = self._demands + 1, max(self._most_demand, streams)
        if self._demands == batch_sizes.DEMANDS_BEFORE_COMPILING:
            # A program's exit waits for it, since a thread inside a backend could crash Python.
            is_served = self._monitor is not None
            threading.Thread(None, self.compile, "nndriver-batches", daemon=is_served).start()

    def compile(self, streams: int = 0) -> None:
        """The size that fits so many streams, by default the most that have come together."""
        with batch_sizes.compiling:
            size = _fitting(self.untried, streams or self._most_demand)
            try:
                with self._monitor.compiling() if self._monitor else nullcontext():
                    batched = self._single.at_batch(size, batch_sizes.CLIENT, of_streams=True)
                self.executables = self.executables | {size: batched}
                self.untried = [each for each in self.untried if each != size]
            except Exception as cause:
                # Without a proof there is no batch. Without memory, a smaller one may still fit.
                self.untried = [
                    x for x in self.untried if x < size and isinstance(cause, OverLimit)
                ]
                _log.info("a model's streams are not run in batches of %d: %s", size, cause)
            self._demands = self._most_demand = 0

    def note_arrival(self, stream: StreamState) -> None:
        """Its step has been queued. The scheduler's lock is held."""
        self.awaited.discard(id(stream))
        if not self.awaited and self._all_arrived.locked():
            self._all_arrived.release()

    def await_arrivals(self, seconds: float) -> None:
        """Sleeps until the last awaited step has been queued. It may return early."""
        self._all_arrived.acquire(timeout=seconds)

    def note_wait(self, has_paid: bool) -> None:
        """One vain wait may only mean that a stream has ended, so the pauses begin short."""
        self._pause = 0 if has_paid else min(2 * self._pause + 1, _MOST_ROUNDS_WITHOUT_WAITING)
        self._rounds_without_waiting = self._pause

    def run(self, steps: Steps) -> list[Outputs]:
        """The outputs of each batch that has run. A stream that is in none has not changed."""
        self._place([each for each in steps if each.rows is None], steps)
        groups: dict[Any, dict[StreamState, Step]] = defaultdict(dict)
        for stream, step in steps.items():
            groups[stream.rows][stream] = step
        has_rest = bool(groups.pop(None, None))
        start = time.perf_counter()
        batches = [self._run_group(rows, its) for rows, its in groups.items()]
        seconds = time.perf_counter() - start
        self.wait_seconds = min(max(seconds / 2, _LEAST_WAIT_SECONDS), _MOST_WAIT_SECONDS)
        self._rounds_without_waiting = max(self._rounds_without_waiting - 1, 0)
        self.awaited = set() if self._rounds_without_waiting else {*map(id, chain(*batches))}
        self._regroup_if_due([*groups], len(steps), has_rest)
        return batches

    def _place(self, newcomers: list[StreamState], steps: Steps) -> None:
        """First in the rows that will run anyway. Whoever finds no row runs alone."""
        if not newcomers:
            return
        try:
            for rows in [each for each in self.groups if any(x.rows is each for x in steps)]:
                self._admit(newcomers, rows)
            while len(newcomers) >= LEAST_STREAMS:
                # Those that have yet to settle on the model will soon want rows too.
                expected = max(self._streams, len(steps)) - len(steps) + len(newcomers)
                size = _fitting(self.executables, expected)
                if expected <= _LEAST_FILL * size:
                    return
                needed = min(size, len(newcomers))
                unused = (x for x in self.groups if x.size == size and x.vacancies >= needed)
                rows = next(unused, None) or self._new_rows(size, steps[newcomers[-1]].inputs)
                self._admit(newcomers, rows)
        except Exception as error:
            _log.debug("streams cannot join a batch: %s", error)
            for stream in newcomers:
                stream.put_off_batching()

    def _new_rows(self, size: int, inputs: Sequence[Array]) -> StateRows:
        with self._monitored():
            rows = StateRows(self.executables[size], size, inputs, batch_sizes.CLIENT)
        self.groups.add(rows)
        return rows

    def _admit(self, newcomers: list[StreamState], rows: StateRows) -> None:
        while newcomers and rows.vacancies:
            rows.admit(newcomers[-1], self._single)
            newcomers.pop()

    def _run_group(self, rows: StateRows, steps: Steps) -> Outputs:
        try:
            with self._monitored() as context:
                return rows.step(self.executables[rows.size], steps, context)
        except DriverError:  # Alone, each step meets its own error, or finds its stream ended.
            return {}

    def _regroup_if_due(self, groups: list[StateRows], streams: int, has_rest: bool) -> None:
        """Streams come and go, which leaves rows mostly idle, or split where one batch would do."""
        is_split = len(groups) + has_rest > math.ceil(streams / max(self.executables))
        is_sparse = streams <= _LEAST_FILL * sum(each.size for each in groups)
        self._misfits = self._misfits + 1 if is_split or is_sparse else 0
        if self._misfits >= MISFITS_BEFORE_REGROUPING:
            self._misfits = 0
            for rows in groups:
                rows.evict_all()

    @contextmanager
    def _monitored(self) -> Iterator[RunContext]:
        context, error = RunContext(), None
        if self._monitor:
            self._monitor.begin(context)
        try:
            yield context
        except Exception as cause:
            raise (error := detached(cause)) from None
        finally:
            if self._monitor:
                self._monitor.end(context, error)


def _fitting(sizes: Collection[int], streams: int) -> int:
    """The smallest size that holds them all, or else the largest."""
    return min((size for size in sizes if size >= streams), default=max(sizes))
