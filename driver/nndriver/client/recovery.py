"""All that a client does when a call gets no answer, or reaches the wrong replica."""

import math
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from tenacity import (
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_random,
    wait_random_exponential,
)

from nndriver.client.transports.base import CutOff, Lost
from nndriver.errors import DriverError, ErrorStatus, UnknownName, missed_deadline
from nndriver.transport.address import Address
from nndriver.transport.wire import CLIENT_KEY

TRIES_FOR_HOME = 64
"""Among 3 replicas, all of them miss by chance once in 10^11 calls."""
MOST_EXTRA_UPLOADS = 8

_Result = TypeVar("_Result")


class OutOfReach(DriverError):
    """A balancer sends this client's calls everywhere but to its session."""


class Home(Protocol):
    """A session, which lives in one replica."""

    address: Address
    is_out_of_reach: bool

    def note_unknown(self) -> None: ...


def retrying_until(end: float) -> Retrying:
    """For as long as the service is lost, up to a time on the monotonic clock."""
    return Retrying(
        retry=retry_if_exception_type(Lost),
        stop=stop_after_delay(end - time.monotonic()),
        wait=wait_random_exponential(multiplier=0.01, max=0.2),
        reraise=True,
    )


def repeat_after(
    loss: Lost,
    attempt: Callable[[bool], _Result],
    seconds: float,
    probe: Callable[[float, str], None],
    check: Callable[[], object],
    deadline: float = math.inf,
) -> _Result:
    """Repeats a call that holds no state, until the service answers or the seconds have passed.

    `attempt` is told whether an earlier one was cut off. `probe` waits for the service up to a
    given time. `check` raises once the call is no longer wanted.
    """
    check()
    if not seconds:
        raise DriverError(loss.status, loss.message) from None
    interrupted, has_answered = isinstance(loss, CutOff), False
    end = min(time.monotonic() + seconds, deadline)

    def repeat() -> _Result:
        nonlocal interrupted, has_answered
        check()
        if not has_answered:  # Only once, or a round robin might give probes every good turn.
            probe(end, loss.message)
            has_answered = True
        try:
            return attempt(interrupted)
        except CutOff:
            interrupted = True
            raise

    try:
        return retrying_until(end)(repeat)
    except Lost as last:
        check()
        if time.monotonic() >= deadline:
            raise missed_deadline() from None
        message = f"{last.message}; it was not back within {seconds:g} s"
        raise DriverError(last.status, message) from None


def repeat_at_home(call: Callable[[], _Result], home: Home) -> _Result:
    """Repeats a call until a balancer sends it to the replica that has its session."""

    def attempt() -> _Result:
        try:
            return call()
        except UnknownName:
            home.note_unknown()
            raise

    try:
        return attempt()  # Nearly always enough, and much cheaper than setting up the retries.
    except UnknownName:
        pass
    retrying = Retrying(
        retry=retry_if_exception_type(UnknownName),
        stop=stop_after_attempt(TRIES_FOR_HOME - 1),
        wait=wait_random(0, 0.002),
        reraise=True,
    )
    try:
        return retrying(attempt)
    except UnknownName:
        home.is_out_of_reach = True
        raise OutOfReach(
            ErrorStatus.DEVICE_UNAVAILABLE,
            f"a stream's state lives in one replica, and {TRIES_FOR_HOME} calls to {home.address} "
            f"reached others: have the balancer route by the header {CLIENT_KEY}",
        ) from None


class UploadPolicy:
    """Says which runs by key carry the model, for replicas that may lack it.

    A round robin sends an upload to the replica after the one that lacked the model, perhaps every
    time. So after each further miss, one more of the next runs carries it too.
    """

    def __init__(self) -> None:
        self._misses = self._due = 0

    def note_miss(self) -> None:
        self._due = min(self._misses, MOST_EXTRA_UPLOADS)
        self._misses += 1

    def is_due(self) -> bool:
        self._due -= 1
        return self._due >= 0
