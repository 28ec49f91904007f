"""What a driver says of itself."""

import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

from nndriver.backend.contract import DeviceType
from nndriver.backend.discovery import Backends
from nndriver.interface import BackendInfo, Capabilities, Performance
from nndriver.model.types import OperandType

EXTENSION = "org.nndriver.extended"

# Nominal, as on a phone: they only rank drivers, against 1 for a runtime's own CPU code.
_DEVICE = Performance(time=0.2, power=0.5)
_FAST_CPU = Performance(time=0.7, power=0.7)
_PLAIN_CPU = Performance(time=1.0, power=1.0)
_HALF_PRECISION_SHARE = 0.75


def describe_driver(backends: Backends, fp16_enabled: bool) -> Capabilities:
    first = next(iter(backends.values()))
    usual = relaxed = _FAST_CPU if first.runs_tflite else _PLAIN_CPU
    if first.device_type is not DeviceType.CPU:
        usual = relaxed = _DEVICE
        if fp16_enabled:
            relaxed = Performance(usual.time * _HALF_PRECISION_SHARE, usual.power)
    types = (each for each in OperandType if not each.is_extension)
    performance = {
        "relaxed_scalar": relaxed,
        "relaxed_tensor": relaxed,
        "IF": usual,
        "WHILE": usual,
    }
    performance |= {each.name: usual for each in types if each is not OperandType.SUBGRAPH}
    modules = {__name__, *(type(each).__module__ for each in backends.values())}
    release, build = _versions(frozenset(name.partition(".")[0] for name in modules))
    infos = (BackendInfo(name, each.device, each.device_type) for name, each in backends.items())
    return Capabilities(release, tuple(infos), first.device_type, build, (EXTENSION,), performance)


@cache
def _versions(packages: frozenset[str]) -> tuple[str, str]:
    """The release, and the release with a digest of the code."""
    modules = (sys.modules.get(package) for package in sorted(packages))
    folders = (Path(each) for module in modules for each in getattr(module, "__path__", ()))
    release = version("nndriver")
    return release, f"{release}+{source_digest(folders).hex()[:12]}"


def source_digest(folders: Iterable[Path]) -> bytes:
    """Of the Python and OpenCL files. A version number would miss an edit in place."""
    total = hashlib.sha256()
    for folder in folders:
        for path in sorted(each for kind in ("py", "cl") for each in folder.rglob(f"*.{kind}")):
            total.update(hashlib.sha256(path.read_bytes()).digest())
    return total.digest()
