"""For whom a piece of work is done, and until when."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Real

from nndriver.errors import DriverError, ErrorStatus, require

MAX_LOOP_SECONDS = 15.0


def _always() -> bool:
    return True


@dataclass(slots=True)
class Terms:
    client: Hashable = None
    priority: int = 0
    """It ranks only the work of one client."""
    deadline: float = math.inf
    """On the monotonic clock."""
    loop_seconds: float | None = None
    """The limit of each WHILE, in place of the model's default."""
    is_wanted: Callable[[], bool] = _always
    """False once the caller has cancelled or gone."""

    def limit(self, timeout: float | None, loop_timeout: float | None = None) -> None:
        """In seconds, from now. An earlier deadline stays."""
        if timeout is not None:
            require(_is_within(timeout, math.inf), f"a timeout must be 0 or more, not {timeout!r}")
            self.deadline = min(self.deadline, time.monotonic() + timeout)
        if loop_timeout is not None:
            require(
                _is_within(loop_timeout, MAX_LOOP_SECONDS),
                f"a loop timeout must be 0 to {MAX_LOOP_SECONDS:g} s, not {loop_timeout!r}",
            )
            self.loop_seconds = loop_timeout

    def check(self) -> None:
        """Raises if there is no point in going on."""
        if time.monotonic() >= self.deadline:
            raise missed_deadline()
        if not self.is_wanted():
            raise DriverError(ErrorStatus.GENERAL_FAILURE, "the call was cancelled")


def missed_deadline() -> DriverError:
    return DriverError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, "the deadline has passed")


def _is_within(seconds: object, most: float) -> bool:
    return isinstance(seconds, Real) and 0 <= float(seconds) <= most


class _Current(threading.local):
    terms: Terms | None = None


current = _Current()
"""The terms of the run on this thread, which loops at any depth heed."""
