"""Finds backends through their entry points."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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


@contextmanager
def _unavailable(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"the {name} backend is unavailable: {as_driver_error(error)}"
        raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message) from error


def _begin(name: str, points: EntryPoints) -> Callable[[], Backend]:
    """Returns what gives the backend. One that is slow to open goes on in the background."""
    with _unavailable(name):
        make = points[name].load()
        if hasattr(make, "begin_opening"):
            finish: Callable[[], Backend] = make.begin_opening()
            return _unavailable(name)(finish)
        backend: Backend = make()
        return lambda: backend


def _begin_survey() -> Callable[[], Survey]:
    opening, missing, points = {}, {}, entry_points(group=_GROUP)
    for name in sorted(points.names, reverse=True):  # So a GPU opens while LiteRT is imported.
        try:
            opening[name] = _begin(name, points)
        except DriverError as error:
            missing[name] = error.message

    def finish() -> Survey:
        available = {}
        for name in sorted(opening):
            try:
                available[name] = opening[name]()
            except DriverError as error:
                missing[name] = error.message
        ranked = sorted(available.items(), key=lambda item: item[1].preference)
        return Survey(dict(ranked), dict(sorted(missing.items())))

    return finish


def survey() -> Survey:
    return _begin_survey()()


def begin_default_backends() -> Callable[[], Backends]:
    """Returns what gives all that suit this machine. Until it is called, they go on opening."""
    surveyed = _begin_survey()

    def finish() -> Backends:
        found = {name: each for name, each in surveyed().available.items() if each.automatic}
        if not found:
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "no backend is available")
        return found

    return finish


def start_backends(compute: str | Sequence[str] | None) -> Backends:
    """Exactly the named backends, or by default all that suit this machine."""
    if compute is None:
        return begin_default_backends()()
    names = [name.strip() for name in compute.split(",")] if isinstance(compute, str) else compute
    names = [_ARM_NN_NAMES.get(name, name) for name in names]
    points = entry_points(group=_GROUP)
    known = sorted(points.names)
    require(names, f"compute names no backend; there are {', '.join(known)}")
    for name in names:
        require(name in known, f"unknown backend {name!r}; there are {', '.join(known)}")
    opening = {name: _begin(name, points) for name in dict.fromkeys(names)}
    return {name: finish() for name, finish in opening.items()}
