"""The most that this process takes on. docs/limits.md says what each limit counts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nndriver.errors import ErrorStatus, OverLimit

HAL_TENSOR_BYTES = 2**32 - 1  # The HAL holds lengths in 32 bits.


def machine_memory(root: Path = Path("/")) -> int:
    """The machine's, or less where this process's control group or one above it says so."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"
            for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                with suppress(OSError, ValueError):  # Absent, or "max".
                    path = root / "sys/fs/cgroup" / controller / folder / name
                    sizes.append(int(path.read_text()))
    return min(sizes)


@dataclass(frozen=True)
class Limits:
    model_bytes: int = 2**36
    request_bytes: int = 2**33
    tensor_bytes: int = HAL_TENSOR_BYTES
    operations: int = 1_000_000
    operands: int = 4_000_000
    subgraphs: int = 100_000
    nesting: int = 32
    memory_bytes: int = machine_memory() * 4 // 5
    client_memory_percent: int = 75
    prepared_models: int = 1024
    handles: int = 2**16
    queue_length: int = 1024
    run_seconds: float = 60
    prepare_seconds: float = 600
    store_bytes: int = 2**31
    sequences: int = 4096
    sequence_idle_seconds: float = 60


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
        raise OverLimit(
            ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT
            if transient
            else ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
            f"{subject}: {amount} is over the limit {name}={most}",
        )
