"""Chooses the threads of a run: the best count when it is alone, or its share of the cores.

No rule tells the best count: it depends on the layers, the caches and the machine's other tenants.
So it is found by timing. Runs that overlap finish more in all if each has cores to itself.
"""

import math
import os
import statistics

from nndriver.errors import require
from nndriver.forking import new_lock

_THREAD_COUNTS = (1, 2, 4, 8, 16)
_WORK_PER_THREAD = 2**25
_MOST_GUESSED_THREADS = 8
_LIGHT_WORK = 2**27
_WORTH_THREADS_SECONDS = 60e-6
_TRIAL_SECONDS = 0.04
_LEAST_RUNS, _MOST_RUNS = 3, 40
_RESTS_SECONDS = (1, 4)
"""Of running, before each further search. One takes so little time that other work can spoil it."""
_LEAST_GAIN = 1.03  # For each doubling.
_RUNNING_PER_OPENING = 8
_LOAD_PER_OPENING = 16  # Load changes again and again, so following it must cost less.


def asked_threads() -> int:
    """The user's number of threads for a run, or 0 to choose it by measurement."""
    asked = os.environ.get("NNDRIVER_CPU_THREADS") or "0"
    require(asked.isdecimal(), f"NNDRIVER_CPU_THREADS must be a number, not {asked!r}")
    return int(asked)


class ThreadSearch:
    """Times one count after another, until none near the best is left.

    A light file starts from one thread, and can afford trial runs before it is used. A heavy one
    starts from a guess, and is timed in the runs that its callers ask for anyway, three times over.
    """

    def __init__(self, work: int) -> None:
        """`work` is an estimate of one run, in multiplications."""
        cores = len(os.sched_getaffinity(0))
        self._counts = [count for count in _THREAD_COUNTS if count <= cores]
        self.is_light = work < _LIGHT_WORK
        most = 1 if self.is_light else min(work // _WORK_PER_THREAD, _MOST_GUESSED_THREADS)
        self.threads = max(count for count in self._counts if count <= most)
        """The count for the next run."""
        self._guess = self.threads
        self.is_over = len(self._counts) == 1
        self._typical_seconds: dict[int, float] = {}
        """The least that any search has found for each count."""
        self._tried: set[int] = set()
        self._rests = [] if self.is_light else [*_RESTS_SECONDS]
        self._rest_left = 0.0
        self._samples: list[float] = []
        self._lock = new_lock()

    def record(self, threads: int, seconds: float, opening_seconds: float = 0) -> None:
        """Notes one run. Another count needs a new session, which takes `opening_seconds`.

        A count is kept for several times that long, so that the search never costs much.
        """
        with self._lock:
            if self.is_over or threads != self.threads:
                return
            if self._rest_left > 0:
                self._rest_left -= seconds
                return
            samples = self._samples
            samples.append(seconds)
            total = sum(samples)
            is_enough = len(samples) >= _MOST_RUNS or total >= _TRIAL_SECONDS
            has_paid = total >= _RUNNING_PER_OPENING * opening_seconds
            if len(samples) >= _LEAST_RUNS and is_enough and has_paid:
                timed = self._typical_seconds
                typical = statistics.median(samples[len(samples) // 3 :])
                timed[threads], self._samples = min(typical, timed.get(threads, typical)), []
                self._tried.add(threads)
                self._move_on()

    def _move_on(self) -> None:
        timed = self._typical_seconds
        best = min(timed, key=lambda count: timed[count] * _LEAST_GAIN ** math.log2(count))
        # Two doublings, since a second thread alone often gains nothing.
        more = (2 * best, 4 * best) if timed[best] >= _WORTH_THREADS_SECONDS else ()
        near = (best // 2, *more, self._guess)
        left = [x for x in near if x in self._counts and x not in self._tried]
        self.threads, self.is_over = left[0] if left else best, not (left or self._rests)
        if self._rests and not left:
            self._rest_left, self._tried = self._rests.pop(0), set()


class Load:
    """How many calls there are at once, on average over the time when there is any.

    It looks only at calls that have ended, so an interrupt or a fork cannot leave it miscounting.
    """

    def __init__(self) -> None:
        self.calls = 1
        """Over the latest period."""
        self._call_seconds = self._busy_seconds = self._latest_end = 0.0

    def record(self, start: float, end: float, opening_seconds: float) -> bool:
        """Notes a call with its wait, and says whether it was alone. A race only blurs the mean."""
        is_alone = start >= self._latest_end
        self._call_seconds += end - start
        self._busy_seconds += end - (start if is_alone else self._latest_end)
        self._latest_end = end
        if (busy := self._busy_seconds) >= max(_TRIAL_SECONDS, _LOAD_PER_OPENING * opening_seconds):
            self.calls = max(round(self._call_seconds / busy), 1)
            self._call_seconds = self._busy_seconds = 0.0
        return is_alone


def share_of_cores(runs: int) -> int:
    """The most threads that each of so many runs at once may have."""
    share = max(len(os.sched_getaffinity(0)) // runs, 1)
    return max(count for count in _THREAD_COUNTS if count <= share)
