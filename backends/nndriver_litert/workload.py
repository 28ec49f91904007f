"""Runs a .tflite file from many threads, on a pool of sessions with the best number of threads."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nndriver import budget
from nndriver.backend.context import RunLimits
from nndriver.backend.contract import Workload
from nndriver.backend.pool import Pool, Slot
from nndriver.errors import invalid
from nndriver.graph.ir import Tensor
from nndriver.model.types import Array
from nndriver_litert.session import InterpreterSession, Session, blank, one_line
from nndriver_litert.threads import Load, ThreadSearch, share_of_cores
from nndriver_litert.traits import LARGE_WEIGHTS_BYTES, LiteRTFile

_MAX_SESSIONS = 4
_LONGEST_TRIAL_RUN_SECONDS = 0.02

OpenSession = Callable[[LiteRTFile, Sequence[Tensor], int, bool], Session]
"""Takes the file, its inputs, the number of threads and whether to use XNNPACK."""


def most_sessions(weight_bytes: int, threads: int = 1) -> int:
    """How many runs may go on at once, if each session keeps this many bytes of weights."""
    if weight_bytes >= LARGE_WEIGHTS_BYTES:
        return 1
    return min(max(len(os.sched_getaffinity(0)) // threads, 1), _MAX_SESSIONS)


class LiteRTWorkload(Workload):
    def __init__(
        self,
        file: LiteRTFile,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        threads: int,
        *,
        may_try: bool,
        open_session: OpenSession = InterpreterSession,
        weight_bytes: int,
        session_bytes: int = 0,
    ) -> None:
        """With 0 `threads`, `may_try` allows a search for the best number, also on blank inputs.

        Each session keeps `weight_bytes` of weights to itself, and is charged `session_bytes`.
        """
        self._session_bytes, self._account = session_bytes, budget.current_account()
        self._open_session = partial(open_session, file, inputs)
        self._dtypes = [tensor.dtype for tensor in outputs]
        self._is_reusable = file.traits.is_reusable
        self._weight_bytes, self._xnnpack, self._opening_seconds = weight_bytes, True, 0.0
        is_searching = may_try and self._is_reusable and not threads
        search = self._search = ThreadSearch(file.traits.work) if is_searching else None
        self.threads = search.threads if search else threads or 1
        first: Slot[Session] = Slot()
        try:
            first.resource = self._new_session()
        except RuntimeError:  # XNNPACK claims some operators that it then cannot set up.
            self._xnnpack = False
        first.resource = first.resource or self._new_session()
        if len(first.resource.output_dtypes) != len(outputs):
            raise ValueError(f"the file has {len(first.resource.output_dtypes)} outputs")
        if search and search.is_light:
            self._time_blank_runs(search, first, [*map(blank, inputs)])
        self._most_sessions = most_sessions(weight_bytes, self.threads)
        self._sessions: Pool[Session] = Pool(self._most_sessions)
        self._sessions.use(_fill, first.resource or self._new_session())
        self._load = Load()
        if search:
            self._choose_threads(search)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.run_within(inputs, RunLimits())

    def run_within(self, inputs: Sequence[Array], limits: RunLimits) -> list[Array]:
        """LiteRT cannot be interrupted in process, so the limits have no effect."""
        if (search := self._search) is None:
            return self._sessions.use(self._run, inputs)
        threads, calls, start = self.threads, self._load.calls, time.perf_counter()
        outputs = self._sessions.use(self._run, inputs)
        is_alone = self._load.record(start, end := time.perf_counter(), self._opening_seconds)
        if is_timed := is_alone and not search.is_over:
            search.record(threads, end - start, self._opening_seconds)
        if is_timed or self._load.calls != calls:
            self._choose_threads(search)
        return outputs

    def _run(self, slot: Slot[Session], inputs: Sequence[Array]) -> list[Array]:
        session, slot.resource = slot.resource, None  # A session that fails is not used again.
        try:
            if session is None or session.threads != self.threads:
                del session  # Two at once could be over the limit on memory.
                session = self._new_session()
            try:
                outputs = session.run(inputs)
            except RuntimeError as error:
                if "xnnpack" not in str(error).lower():
                    raise
                self._xnnpack = False  # XNNPACK rejects some dynamic shapes only in a run.
                session = self._new_session()
                outputs = session.run(inputs)
        except (RuntimeError, ValueError) as error:
            raise invalid(f"LiteRT stopped: {one_line(error)}") from None
        if self._is_reusable:
            slot.resource = session
        if session.output_dtypes == self._dtypes:
            return outputs
        return [*map(_in_type, outputs, self._dtypes)]

    def _new_session(self) -> Session:
        with budget.charging(self._account):
            charge = budget.Charge(self._session_bytes, "the weights and tensors of a run")
        threads, start = self.threads, time.perf_counter()
        session = self._open_session(threads, self._xnnpack)
        self._opening_seconds = time.perf_counter() - start
        session.charge, session.threads = charge, threads
        return session

    def _time_blank_runs(
        self, search: ThreadSearch, slot: Slot[Session], blanks: list[Array]
    ) -> None:
        """Ends with a session for the best count so far in the slot, or with none."""
        seconds = 0.0
        while not search.is_over and seconds < _LONGEST_TRIAL_RUN_SECONDS:
            slot.resource = slot.resource or self._new_session()
            start = time.perf_counter()
            try:
                slot.resource.run(blanks)
            except (RuntimeError, ValueError):  # Zeros are not legal for every model.
                return
            search.record(self.threads, seconds := time.perf_counter() - start)
            if search.threads != self.threads:
                slot.resource, self.threads = None, search.threads

    def _choose_threads(self, search: ThreadSearch) -> None:
        """Each session follows at its next run."""
        runs = min(self._load.calls, most_sessions(self._weight_bytes))
        self.threads = min(search.threads, share_of_cores(runs))
        if (most := most_sessions(self._weight_bytes, self.threads)) != self._most_sessions:
            self._sessions, self._most_sessions = Pool(most), most
        if search.is_over and search.threads == 1:
            self._search = None


def _fill(slot: Slot[Session], session: Session) -> None:
    slot.resource = session


def _in_type(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):  # Beyond float16's range lies infinity.
        return array.astype(dtype)
