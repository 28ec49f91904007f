"""How many fronts a service has when its operator does not say."""

import math
import os
from contextlib import suppress
from pathlib import Path

_MOST_CORES_WITHOUT_FRONTS = 4
_MOST_FRONTS = 8  # Beyond this, the worker is the limit.


def default_fronts(cores: int, has_gpu: bool) -> int:
    """Without a GPU, models need the cores more than parsing does."""
    if cores <= _MOST_CORES_WITHOUT_FRONTS or not has_gpu:
        return 0
    return min(cores // 2, _MOST_FRONTS)


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Those that this process may run on, or fewer where its container has a quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # Absent, or "max".
        quota, period = map(int, quota_file.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores
