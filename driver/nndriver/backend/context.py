"""When a run must give up. Loops, and workloads that can be interrupted, ask as they go."""

import math
import time
from dataclasses import dataclass
from numbers import Real

from nndriver import limits
from nndriver.errors import DriverError, ErrorStatus, missed_deadline, require

HAL_LOOP_SECONDS = 2.0
EXTENDED_LOOP_SECONDS = 15.0
MAX_LOOP_SECONDS = 15.0


@dataclass(slots=True, eq=False, kw_only=True)
class RunLimits:
    """Times are in seconds, on the monotonic clock."""

    deadline: float = math.inf
    """The caller's."""
    service_deadline: float = math.inf
    """When the run passes the service's limit `run_seconds`."""
    loop_timeout: float | None = None
    """The limit of each WHILE, in place of the model's default."""
    is_cancelled: bool = False

    def check(self) -> None:
        """Raises if the run should not go on."""
        now = time.monotonic()
        if now >= self.deadline:
            raise missed_deadline()
        if self.is_cancelled:
            raise cancelled()
        if now >= self.service_deadline:
            message = f"it takes longer than the limit run_seconds={limits.active.run_seconds}"
            raise DriverError(ErrorStatus.MISSED_DEADLINE_PERSISTENT, message)

    def loop_seconds(self, extended: bool) -> float:
        if self.loop_timeout is not None:
            return self.loop_timeout
        return EXTENDED_LOOP_SECONDS if extended else HAL_LOOP_SECONDS


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    require(_is_within(timeout, math.inf), f"a timeout must be 0 or more, not {timeout!r}")
    return time.monotonic() + timeout


def checked_loop_timeout(seconds: float | None) -> float | None:
    require(
        seconds is None or _is_within(seconds, MAX_LOOP_SECONDS),
        f"a loop timeout must be 0 to {MAX_LOOP_SECONDS:g} s, not {seconds!r}",
    )
    return seconds


def cancelled() -> DriverError:
    return DriverError(ErrorStatus.GENERAL_FAILURE, "the call was cancelled")


def endless_loop(seconds: float) -> DriverError:
    message = f"the loop did not end in {seconds:g} s"
    return DriverError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, message)


def _is_within(seconds: object, most: float) -> bool:
    return isinstance(seconds, Real) and 0 <= float(seconds) <= most
