"""Records which models were in use when workers died, and decides which of them to refuse."""

import threading
import time
from typing import NamedTuple

from nndriver.server.monitoring.ledger import Entry
from nndriver.server.monitoring.watch import Verdicts

CRASHES_BEFORE_REFUSAL = 3
HISTORY_SECONDS = 3600


class WorkerExit(NamedTuple):
    """How a worker ended, and what it was doing."""

    kind: str
    """The label `cause` of the restart metric."""
    description: str
    """Completes the sentence "the worker ..."."""
    jobs: list[Entry]
    """The runs, compilations and support queries that were under way."""
    suspects: list[Entry]
    """The jobs that could have caused the exit."""


class CrashHistory:
    """Counts a crash against a model only if no other model can have caused it.

    Of several suspects, those that were suspects before are taken as the likely ones.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._crashes: list[tuple[str, float]] = []
        self._suspects: dict[str, float] = {}
        self._refused: dict[str, float] = {}

    def record(self, ended: WorkerExit) -> Verdicts:
        """Gives what the next worker must know: the models to refuse, and those to run apart."""
        with self._lock:
            now = time.monotonic()
            self._forget(now - HISTORY_SECONDS)
            suspects = {job.digest.hex() for job in ended.suspects}
            likely = (suspects & self._suspects.keys()) or suspects
            self._suspects |= dict.fromkeys(suspects, now)
            if len(likely) == 1:
                (culprit,) = likely
                self._crashes.append((culprit, now))
                if sum(model == culprit for model, _ in self._crashes) >= CRASHES_BEFORE_REFUSAL:
                    self._refused[culprit] = now
            # A kill from outside is no reason to refuse the repeats of a model that has run.
            interrupted = ended.suspects if ended.kind == "killed" else ended.jobs
            return Verdicts(
                {model: since + HISTORY_SECONDS for model, since in self._refused.items()},
                frozenset(self._suspects.keys() - self._refused.keys()),
                frozenset(job.digest.hex() for job in interrupted),
                ended.description,
            )

    def _forget(self, before: float) -> None:
        self._crashes = [each for each in self._crashes if each[1] > before]
        self._suspects = {model: at for model, at in self._suspects.items() if at > before}
        self._refused = {model: at for model, at in self._refused.items() if at > before}
