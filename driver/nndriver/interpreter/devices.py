"""The devices that all the interpreters and compiled models of a process share."""

import os
import warnings
from collections.abc import Sequence
from functools import cache

from nndriver.backend.contract import DeviceType
from nndriver.client.device import connect
from nndriver.engine.device import open_device
from nndriver.interface import Device
from nndriver.interpreter.errors import DriverRuntimeError, raised_as, value_error

_gpu_owners: dict[Device, int] = {}
"""For a device that chose a GPU by default: the process that opened it."""


def choose_device(compute: str | Sequence[str] | None, server: str | None) -> Device:
    """With neither, NNDRIVER_COMPUTE and NNDRIVER_SERVER decide."""
    if compute is None and server is None:
        compute, server = (os.environ.get(f"NNDRIVER_{n}") or None for n in ("COMPUTE", "SERVER"))
    elif compute is not None and server is not None:
        raise value_error("compute cannot go with server: the service chooses its backends")
    names = compute if compute is None or isinstance(compute, str) else ",".join(compute)
    with raised_as(DriverRuntimeError):
        return usable_here(_shared_device(names, server))


def usable_here(device: Device) -> Device:
    """A GPU does not survive a fork, and a script that forks must work as it did on LiteRT."""
    if _gpu_owners.get(device) in (None, os.getpid()):
        return device
    return _cpu_device(device)


@cache
def _shared_device(compute: str | None, server: str | None) -> Device:
    if server:
        return connect(server)
    device = open_device(compute)
    if compute is None and device.get_capabilities().device_type is not DeviceType.CPU:
        _gpu_owners[device] = os.getpid()
    return device


@cache
def _cpu_device(inherited: Device) -> Device:
    warnings.warn(
        "a forked process cannot use its parent's GPU, so nndriver runs its models on the CPU. "
        'For the GPU, use the "spawn" start method of multiprocessing, or a service',
        stacklevel=1,
    )
    backends = inherited.get_capabilities().backends
    return open_device([each.name for each in backends if each.device_type is DeviceType.CPU])
