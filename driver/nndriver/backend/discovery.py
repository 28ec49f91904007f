"""Finds backends through their entry points."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoints, entry_points

from nndriver.backend.contract import Backend
from nndriver.errors import DriverError, ErrorStatus, as_driver_error, require

_GROUP = "nndriver.backends"
_ARM_NN_NAMES = {"GpuAcc": "opencl", "CpuAcc": "litert", "CpuRef": "reference"}

Backends = dict[str, Backend]
"""By name, in order of preference."""


@dataclass(frozen=True)
class Survey:
    available: Backends
    missing: dict[str, str]
    """For each backend that cannot start, why, and what would fix it."""


def _start(name: str, points: EntryPoints) -> Backend:
    try:
        backend: Backend = points[name].load()()
    except Exception as error:
        message = f"the {name} backend is unavailable: {as_driver_error(error)}"
        raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message) from error
    return backend


def survey() -> Survey:
    available, missing, points = {}, {}, entry_points(group=_GROUP)
    for name in sorted(points.names):
        try:
            available[name] = _start(name, points)
        except DriverError as error:
            missing[name] = error.message
    return Survey(dict(sorted(available.items(), key=lambda item: item[1].preference)), missing)


def start_backends(compute: str | Sequence[str] | None) -> Backends:
    """Exactly the named backends, or by default all that suit this machine."""
    if compute is None:
        found = {name: each for name, each in survey().available.items() if each.automatic}
        if not found:
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "no backend is available")
        return found
    names = [name.strip() for name in compute.split(",")] if isinstance(compute, str) else compute
    names = [_ARM_NN_NAMES.get(name, name) for name in names]
    points = entry_points(group=_GROUP)
    known = sorted(points.names)
    require(names, f"compute names no backend; there are {', '.join(known)}")
    for name in names:
        require(name in known, f"unknown backend {name!r}; there are {', '.join(known)}")
    return {name: _start(name, points) for name in dict.fromkeys(names)}
