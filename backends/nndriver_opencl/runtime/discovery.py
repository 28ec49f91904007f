"""Chooses among the machine's OpenCL devices, and says what to do if there is none."""

import os
from collections.abc import Mapping
from pathlib import Path

import platformdirs
import pyopencl as cl

from nndriver.backend.contract import DEVICE_VARIABLE, DeviceType
from nndriver.errors import DriverError, ErrorStatus, invalid
from nndriver_opencl.building.cache import NO_CACHE, Cache
from nndriver_opencl.runtime import forking
from nndriver_opencl.runtime.device import OpenCLDevice, type_of

_HOW_TO_INSTALL = (
    "Install your GPU vendor's OpenCL driver (on Debian: nvidia-opencl-icd, intel-opencl-icd or "
    "mesa-opencl-icd), or for OpenCL on the CPU run: sudo apt-get install pocl-opencl-icd. "
    "Mesa's Rusticl lists a GPU only if RUSTICL_ENABLE names its driver, such as radeonsi, iris, "
    "panfrost or freedreno"
)


def _platforms() -> list[cl.Platform]:
    forking.refuse_if_inherited()
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # What the loader answers when no driver is installed.
        return []
    forking.note_drivers_loaded()
    return list(platforms)


def _ranked_devices() -> list[cl.Device]:
    """GPUs with memory of their own first, and CPUs last.

    A compute unit is 8 lanes for one vendor and 128 for another, so their number only ranks the
    devices of one driver. Drivers rank by their largest memory.
    """
    ranks = {}
    for number, platform in enumerate(_platforms()):
        try:
            devices = platform.get_devices()
        except cl.Error:  # A driver whose hardware is absent.
            continue
        for each in devices:
            memory = max(peer.global_mem_size for peer in _like(each, devices))
            is_cpu, is_integrated = type_of(each) is DeviceType.CPU, each.host_unified_memory
            ranks[each] = is_cpu, is_integrated, -memory, number, -each.max_compute_units
    return sorted(ranks, key=ranks.__getitem__)


def _like(device: cl.Device, devices: list[cl.Device]) -> list[cl.Device]:
    """Of one driver and type, so that a laptop's small GPU is no peer of its large one."""
    return [d for d in devices if (d.platform, type_of(d)) == (device.platform, type_of(device))]


def _full_name(device: cl.Device) -> str:
    return f"{device.platform.name.strip()}: {device.name.strip()}"


def _chosen(choice: str, devices: list[cl.Device]) -> cl.Device:
    """By N, TEXT or TEXT#N: the Nth of the best devices whose driver or name has the text."""
    text, _, number = choice.partition("#")
    if choice.isdecimal():
        text, number = "", choice
    named = [each for each in devices if text.casefold() in _full_name(each).casefold()]
    like = _like(named[0], named) if named else []
    if like and not number:
        return like[0]
    if number.isdecimal() and int(number) < len(like):
        return like[int(number)]
    raise invalid(
        f"{DEVICE_VARIABLE} must be from 0 to {len(_like(devices[0], devices)) - 1} here, not "
        f"{choice!r}, or part of one of these names: {'; '.join(map(_full_name, devices))}"
    )


def _advice() -> str:
    folder = Path(os.environ.get("POCL_CACHE_DIR") or platformdirs.user_cache_dir())
    if any("Portable Computing" in each.name for each in _platforms()):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            is_writable = os.access(folder, os.W_OK)
        except OSError:
            is_writable = False
        if not is_writable:
            return (
                f"PoCL needs a folder for its cache, and cannot write to {folder}. "
                "Set XDG_CACHE_HOME or POCL_CACHE_DIR to one that you can write to"
            )
    return _HOW_TO_INSTALL


def count_peers(found: OpenCLDevice, environment: Mapping[str, str]) -> int:
    """1 where the user has chosen a device, or the best one does not work."""
    devices = _ranked_devices()
    if environment.get(DEVICE_VARIABLE) or found.context.devices != devices[:1]:
        return 1
    return len(_like(devices[0], devices))


def candidates(environment: Mapping[str, str]) -> list[cl.Device]:
    """All devices from the best on, unless the user has chosen one."""
    devices, choice = _ranked_devices(), environment.get(DEVICE_VARIABLE)
    return [_chosen(choice, devices)] if devices and choice else devices


def find_device(
    cache: Cache = NO_CACHE,
    environment: Mapping[str, str] = os.environ,
    preloaded: cl.Context | None = None,
) -> OpenCLDevice:
    """The first candidate that passes the probes."""
    faults = []
    for device in candidates(environment):
        try:
            context = preloaded if preloaded and preloaded.devices == [device] else None
            return OpenCLDevice(device, cache, context)
        except (cl.Error, DriverError) as error:
            faults.append(f"{device.name.strip()}: {error}")
    problem = f"works ({'; '.join(faults)})" if faults else "was found"
    raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, f"no OpenCL device {problem}. {_advice()}")
