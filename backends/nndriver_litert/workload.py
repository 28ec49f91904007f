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
from nndriver.errors import OverLimit, invalid, require
from nndriver.graph.ir import Tensor
from nndriver.model.types import Array
from nndriver_litert.session import InterpreterSession, Session, blank, one_line
from nndriver_litert.traits import LARGE_WEIGHTS_BYTES, LiteRTFile

_THREAD_COUNTS = (1, 2, 4, 8, 16)
_WORTH_THREADS_SECONDS = 60e-6
_TRIAL_SECONDS = 0.04
_LEAST_GAIN = 1.03
_MOST_IDLE_GROWTH = 4  # Two doublings that gain nothing end the search.
_MAX_SESSIONS = 4

OpenSession = Callable[[LiteRTFile, Sequence[Tensor], int, bool], Session]
"""Takes the file, its inputs, the number of threads and whether to use XNNPACK."""


def asked_threads() -> int:
    """The user's number of threads for a run, or 0 to choose it by measurement."""
    asked = os.environ.get("NNDRIVER_CPU_THREADS") or "0"
    require(asked.isdecimal(), f"NNDRIVER_CPU_THREADS must be a number, not {asked!r}")
    return int(asked)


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
        """With 0 `threads`, `may_try` allows runs on blank inputs, to find the best number.

        Each session keeps `weight_bytes` of weights to itself, and is charged `session_bytes`.
        """
        self._session_bytes, self._account = session_bytes, budget.current_account()
        self._open_session = partial(open_session, file, inputs)
        self._dtypes = [tensor.dtype for tensor in outputs]
        self._is_reusable = file.traits.is_reusable
        self.threads, self._xnnpack = threads or 1, True
        first: Slot[Session] = Slot()
        try:
            first.resource = self._new_session()
        except RuntimeError:  # XNNPACK claims some operators that it then cannot set up.
            self._xnnpack = False
        first.resource = first.resource or self._new_session()
        if len(first.resource.output_dtypes) != len(outputs):
            raise ValueError(f"the file has {len(first.resource.output_dtypes)} outputs")
        if may_try and self._is_reusable and not threads:
            keeps_two = file.traits.weight_bytes < LARGE_WEIGHTS_BYTES
            self._choose_threads(first, [*map(blank, inputs)], keeps_two)
        self._sessions: Pool[Session] = Pool(most_sessions(weight_bytes, self.threads))
        self._sessions.use(_fill, first.resource or self._new_session())

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._sessions.use(self._run, inputs)

    def run_within(self, inputs: Sequence[Array], limits: RunLimits) -> list[Array]:
        """LiteRT cannot be interrupted in process. This saves the default's call of `run`."""
        return self._sessions.use(self._run, inputs)

    def _run(self, slot: Slot[Session], inputs: Sequence[Array]) -> list[Array]:
        session, slot.resource = slot.resource, None  # A session that fails is not used again.
        try:
            session = session or self._new_session()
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

    def _new_session(self, threads: int = 0) -> Session:
        with budget.charging(self._account):
            charge = budget.Charge(self._session_bytes, "the weights and tensors of a run")
        session = self._open_session(threads or self.threads, self._xnnpack)
        session.charge = charge
        return session

    def _choose_threads(self, best: Slot[Session], blanks: list[Array], keeps_two: bool) -> None:
        """No rule tells the best count: it depends on the layers, the caches and other tenants.

        `best` ends with the fastest session, or empty if that had to make room for a later one.
        """
        assert best.resource
        try:
            least = _typical_seconds(best.resource, blanks)
        except (RuntimeError, ValueError):  # Zeros are not legal for every model.
            return
        cores = len(os.sched_getaffinity(0))
        for threads in _THREAD_COUNTS[1:]:
            gains_nothing = threads > _MOST_IDLE_GROWTH * self.threads
            if threads > cores or least < _WORTH_THREADS_SECONDS or gains_nothing:
                break
            if not keeps_two:
                best.resource = None
            try:
                rival = self._new_session(threads)
            except OverLimit:
                break
            seconds = _typical_seconds(rival, blanks)
            if seconds * _LEAST_GAIN < least:
                best.resource, least, self.threads = rival, seconds, threads
            del rival  # Its idle threads spin, and would slow the next trial.


def _fill(slot: Slot[Session], session: Session) -> None:
    slot.resource = session


def _in_type(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):  # Beyond float16's range lies infinity.
        return array.astype(dtype)


def _typical_seconds(session: Session, inputs: list[Array]) -> float:
    samples: list[float] = []
    while len(samples) < 3 or (sum(samples) < _TRIAL_SECONDS and len(samples) < 40):
        start = time.perf_counter()
        session.run(inputs)
        samples.append(time.perf_counter() - start)
    return float(np.median(samples[len(samples) // 3 :]))
