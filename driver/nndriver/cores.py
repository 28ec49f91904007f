"""How many cores this process can keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Those that this process may run on, or fewer where its container has a quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # Absent, or "max".
        quota, period = map(int, quota_file.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores
