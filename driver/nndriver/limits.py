"""The most that this process takes on. docs/limits.md says what each limit counts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nndriver.errors import DriverError, ErrorStatus


@dataclass(frozen=True)
class Limits:
    model_bytes: int = 2**31
    request_bytes: int = 2**33
    prepared_models: int = 1024
    handles: int = 2**16
    queue_length: int = 1024
    run_seconds: float = 60
    prepare_seconds: float = 600
    store_bytes: int = 2**31


active = Limits()
"""For the whole process, since models are read before any device sees them."""


@contextmanager
def applied(limits: Limits) -> Iterator[None]:
    global active
    before, active = active, limits
    try:
        yield
    finally:
        active = before


def check(name: str, amount: float, subject: str, *, transient: bool = False) -> None:
    """`transient` says that the same call may pass later."""
    most = getattr(active, name)
    if amount > most:
        raise DriverError(
            ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT
            if transient
            else ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
            f"{subject}: {amount} is over the limit {name}={most}",
        )
