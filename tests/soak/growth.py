"""What processes hold, and the rule by which that counts as flat."""

import statistics
from dataclasses import dataclass
from pathlib import Path

MEGABYTES, DESCRIPTORS, THREADS = "MB", "descriptors", "threads"
_MEMORY_SHARE = 0.02


def footprint(pids):
    total = dict.fromkeys((MEGABYTES, DESCRIPTORS, THREADS), 0)
    for folder in (Path("/proc", str(pid)) for pid in pids):
        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        total[MEGABYTES] += int(status.get("VmRSS", "0").split()[0]) / 1024
        total[DESCRIPTORS] += len([*(folder / "fd").iterdir()])
        total[THREADS] += int(status["Threads"])
    return total


@dataclass(frozen=True)
class Trend:
    measure: str
    quarters: list[float]
    """The median of each."""

    @classmethod
    def of(cls, measure, samples):
        """Each sample is a quarter's number and an amount."""
        parts = ([amount for quarter, amount in samples if quarter == n] for n in range(4))
        return cls(measure, [*map(statistics.median, parts)])

    def is_flat(self, clients):
        """The first quarter fills caches. Counts move with the calls that are in flight."""
        _, second, _, last = self.quarters
        return last - second <= (second * _MEMORY_SHARE if self.measure == MEGABYTES else clients)
