"""A worker's side of supervision: it notes each job in the ledger, and refuses blamed models."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from nndriver import limits
from nndriver.backend.context import RunLimits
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

    def monitor(self, digest: bytes) -> "ModelMonitor":
        suspects = self._verdicts.suspects
        return ModelMonitor(self, digest, is_suspect=len(suspects) > 1 and digest.hex() in suspects)


class ModelMonitor:
    """Notes one model's runs and compilations in the ledger. It is the engine's `Monitor`."""

    def __init__(self, watch: Watch, digest: bytes, is_suspect: bool) -> None:
        self._watch, self._ledger, self._digest = watch, watch.ledger, digest
        self._is_suspect, self._has_run = is_suspect, False
        self._places: dict[RunLimits, int] = {}
        """In the ledger."""
        self._isolated: set[RunLimits] = set()

    def begin(self, run: RunLimits, is_run: bool = True) -> None:
        if self._is_suspect:  # For a while suspects go one at a time, so that a crash names one.
            left = self._watch.probation_end - time.monotonic()
            if left > 0 and self._watch.probation.acquire(timeout=left):
                self._isolated.add(run)
        seconds = limits.active.run_seconds if is_run else limits.active.prepare_seconds
        self._places[run] = place = self._ledger.take_place()
        run.service_deadline = end = time.monotonic() + seconds
        self._ledger.write(place, end, self._digest, is_run, is_run and self._has_run)

    def end(self, run: RunLimits, error: DriverError | None, is_run: bool = True) -> None:
        if error and error.status is ErrorStatus.GENERAL_FAILURE:
            self._watch.check_devices()
        self._ledger.strike_out(self._places.pop(run))
        self._has_run |= is_run
        if run in self._isolated:
            self._isolated.remove(run)
            self._watch.probation.release()

    def compiling(self, run: RunLimits | None = None) -> AbstractContextManager[None]:
        return self._within(run) if run else self._alone()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        self.begin(job := RunLimits(), is_run=False)
        try:
            yield
        except Exception as cause:
            self.end(job, as_driver_error(cause), is_run=False)
            raise
        self.end(job, None, is_run=False)

    @contextmanager
    def _within(self, run: RunLimits) -> Iterator[None]:
        place, start = self._places[run], time.monotonic()
        self._ledger.write(place, start + limits.active.prepare_seconds, self._digest, False, False)
        try:
            yield
        finally:
            run.service_deadline += time.monotonic() - start
            self._ledger.write(place, run.service_deadline, self._digest, True, self._has_run)
