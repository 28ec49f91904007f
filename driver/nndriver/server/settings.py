"""What the operator of a service chooses. It travels to each worker as JSON."""

from dataclasses import dataclass, field
from pathlib import Path

from nndriver import limits
from nndriver.limits import Limits
from nndriver.server.access.tokens import Access
from nndriver.transport.address import Address
from nndriver.transport.wire import MAX_MESSAGE_BYTES

DRAIN_SECONDS = 30
RESTART_WAIT_SECONDS = 10.0
"""For a worker or a front. Less than the 20 after which gRPC's clients give up connecting."""
ENVELOPE_BYTES = 2**20


@dataclass(frozen=True)
class Settings:
    unsupported_operations: frozenset[int] = frozenset()
    """Positions to report as unsupported. Prepare ignores them: it may be given only a part."""
    dump_folder: Path | None = None
    """Receives the inputs and outputs of each run."""
    profile: bool = False
    """Adds the time of each kernel to the dumps."""
    store_folder: Path | None = None
    max_batch: int | None = None
    """By default only models that run wholly off the CPU are batched."""
    model_files: dict[str, Path] = field(default_factory=dict)
    """By name."""
    model_folder: Path | None = None
    frigate: Address | None = None
    """Where Frigate's detectors connect."""
    frigate_model: str | None = None
    """The named model that they all get. By default each announces its own."""
    allow_shared_memory: bool = False
    """Lets callers on this host register files of /dev/shm, as Triton's clients do."""
    access: Access = field(default_factory=Access)
    limits: Limits = field(default_factory=Limits)


def largest_message() -> int:
    """A larger one is refused by its header, before any memory is taken for it."""
    active = limits.active
    content = min(max(active.model_bytes, active.request_bytes), active.memory_bytes)
    return min(content + ENVELOPE_BYTES, MAX_MESSAGE_BYTES)
