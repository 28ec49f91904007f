"""For whom a piece of work is done, and until when."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Real
from typing import Protocol

from nndriver import limits
from nndriver.errors import DriverError, ErrorStatus, require

MAX_LOOP_SECONDS = 15.0


def _always() -> bool:
    return True


class Guard(Protocol):
    """Told when work has its turn, so that a crash or a hang can be traced to it."""

    limit: str
    """The name of the limit on a turn."""

    def begin(self, terms: "Terms") -> None: ...

    def end(self, terms: "Terms") -> None: ...

    def failed(self, cause: Exception) -> None: ...

    def compiling(self, terms: "Terms") -> AbstractContextManager[None]:
        """That time does not count towards a run's."""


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
    guard: Guard | None = None
    turn_end: float = math.inf
    place: int = 0
    """Both are the guard's to set."""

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

    def check_turn(self) -> None:
        """As `check`, for work that has begun."""
        self.check()
        if self.guard and time.monotonic() >= self.turn_end:
            limit = f"{self.guard.limit}={getattr(limits.active, self.guard.limit)}"
            raise DriverError(
                ErrorStatus.MISSED_DEADLINE_PERSISTENT, f"it takes longer than the limit {limit}"
            )


def missed_deadline() -> DriverError:
    return DriverError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, "the deadline has passed")


def _is_within(seconds: object, most: float) -> bool:
    return isinstance(seconds, Real) and 0 <= float(seconds) <= most


class _Current(threading.local):
    terms: Terms | None = None

    def compiling(self) -> AbstractContextManager[None]:
        terms = self.terms
        return terms.guard.compiling(terms) if terms and terms.guard else nullcontext()


current = _Current()
"""The terms of the run on this thread, which loops at any depth heed."""
