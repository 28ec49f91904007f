"""Works out from the ends of workers which models to refuse."""

import threading
import time
from typing import NamedTuple

from nndriver.server.monitoring.ledger import Entry
from nndriver.server.monitoring.watch import Verdicts

STRIKES = 3
MEMORY_SECONDS = 3600


class Ending(NamedTuple):
    kind: str
    """One word, for metrics."""
    cause: str
    """What the worker did."""
    jobs: list[Entry]
    """All that were under way."""
    accused: list[Entry]
    """Those that may be at fault."""


class Blame:
    """A model gets a strike only where no other can be the cause."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._strikes: list[tuple[str, float]] = []
        self._suspects: dict[str, float] = {}
        self._refused: dict[str, float] = {}

    def judge(self, ending: Ending) -> Verdicts:
        with self._lock:
            now = time.monotonic()
            self._forget(now - MEMORY_SECONDS)
            accused = {job.digest.hex() for job in ending.accused}
            likely = (accused & self._suspects.keys()) or accused
            self._suspects |= dict.fromkeys(accused, now)
            if len(likely) == 1:
                (culprit,) = likely
                self._strikes.append((culprit, now))
                if sum(model == culprit for model, _ in self._strikes) >= STRIKES:
                    self._refused[culprit] = now
            return Verdicts(
                {model: since + MEMORY_SECONDS for model, since in self._refused.items()},
                frozenset(self._suspects.keys() - self._refused.keys()),
                frozenset(job.digest.hex() for job in ending.jobs),
                ending.cause,
            )

    def _forget(self, before: float) -> None:
        self._strikes = [each for each in self._strikes if each[1] > before]
        self._suspects = {model: at for model, at in self._suspects.items() if at > before}
        self._refused = {model: at for model, at in self._refused.items() if at > before}
