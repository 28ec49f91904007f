"""A worker's side of supervision: it notes each job in the ledger, and heeds earlier verdicts."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from nndriver import limits
from nndriver.backend.context import Terms
from nndriver.errors import DriverError, ErrorStatus, as_driver_error
from nndriver.server.monitoring.ledger import Ledger

_PROBATION_SECONDS = 120


@dataclass(frozen=True)
class Verdicts:
    """What the ends of earlier workers say of models, which go by their digests in hex."""

    refused: dict[str, float] = field(default_factory=dict)
    """Until when, on the monotonic clock."""
    suspects: frozenset[str] = frozenset()
    interrupted: frozenset[str] = frozenset()
    """In use when the last worker ended."""
    cause: str = ""
    """Of that end."""


class Refused(DriverError):
    def __init__(self, until: float) -> None:
        super().__init__(
            ErrorStatus.GENERAL_FAILURE,
            "the model keeps crashing or hanging the worker, so it is refused for another "
            f"{(until - time.monotonic()) / 60:.0f} minutes, or until the service is restarted",
        )
        self.until = until


class Watch:
    def __init__(
        self,
        ledger: Ledger | None = None,
        verdicts: Verdicts | None = None,
        check_devices: Callable[[], None] = lambda: None,
    ) -> None:
        self.ledger = ledger or Ledger()
        self.check_devices = check_devices
        self._verdicts = verdicts or Verdicts()
        self.probation = threading.RLock()
        self.probation_end = time.monotonic() + _PROBATION_SECONDS

    def admit(self, digest: bytes, interrupted: bool) -> None:
        verdicts, name = self._verdicts, digest.hex()
        if interrupted and name in verdicts.interrupted and time.monotonic() < self.probation_end:
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE,
                f"the worker {verdicts.cause} during this call, and has been restarted",
            )
        if (until := verdicts.refused.get(name, 0)) > time.monotonic():
            raise Refused(until)

    def guard(self, digest: bytes, *, is_run: bool) -> "JobGuard":
        suspects = self._verdicts.suspects
        if len(suspects) > 1 and digest.hex() in suspects:
            return _SuspectGuard(self, digest, is_run)
        return JobGuard(self, digest, is_run)


class JobGuard:
    """For the runs of one model, or for all else that is done with it."""

    def __init__(self, watch: Watch, digest: bytes, is_run: bool) -> None:
        self._watch, self._ledger = watch, watch.ledger
        self._digest, self._is_run = digest, is_run
        self._has_run = False
        self.limit = "run_seconds" if is_run else "prepare_seconds"

    def begin(self, terms: Terms) -> None:
        terms.place = place = self._ledger.take_place()
        terms.turn_end = end = time.monotonic() + getattr(limits.active, self.limit)
        self._ledger.write(place, end, self._digest, self._is_run, self._has_run)

    def end(self, terms: Terms) -> None:
        self._ledger.strike_out(terms.place)
        self._has_run = self._is_run

    def failed(self, cause: Exception) -> None:
        if as_driver_error(cause).status is ErrorStatus.GENERAL_FAILURE:
            self._watch.check_devices()

    @contextmanager
    def compiling(self, terms: Terms) -> Iterator[None]:
        if not self._is_run:
            yield
            return
        start = time.monotonic()
        end = start + limits.active.prepare_seconds
        self._ledger.write(terms.place, end, self._digest, False, False)
        try:
            yield
        finally:
            terms.turn_end += time.monotonic() - start
            self._ledger.write(terms.place, terms.turn_end, self._digest, True, self._has_run)


class _SuspectGuard(JobGuard):
    """For a while suspects go one at a time, so that the next crash tells them apart."""

    def __init__(self, watch: Watch, digest: bytes, is_run: bool) -> None:
        super().__init__(watch, digest, is_run)
        self._holders: set[int] = set()

    def begin(self, terms: Terms) -> None:
        left = self._watch.probation_end - time.monotonic()
        is_held = left > 0 and self._watch.probation.acquire(timeout=left)
        super().begin(terms)
        if is_held:
            self._holders.add(terms.place)

    def end(self, terms: Terms) -> None:
        is_held = terms.place in self._holders
        self._holders.discard(terms.place)
        super().end(terms)
        if is_held:
            self._watch.probation.release()
