"""What the operator of a service chooses."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    unsupported_operations: frozenset[int] = frozenset()
    """Positions to report as unsupported. Prepare ignores them: it may be given only a part."""
    dump_folder: Path | None = None
    """Receives the inputs and outputs of each run."""
    profile: bool = False
    """Adds the time of each kernel to the dumps."""
