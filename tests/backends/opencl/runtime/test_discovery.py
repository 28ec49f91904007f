"""The choice among devices, and what the probes find."""

import os
import subprocess
import sys
from dataclasses import dataclass, field

import pyopencl as cl
import pytest

import nndriver
from nndriver_opencl import OpenCLBackend
from nndriver_opencl.runtime import discovery, preloading, probes
from tests.support.models import refused


@dataclass(eq=False)
class Platform:
    name: str
    devices: list = field(default_factory=list)

    def get_devices(self):
        return self.devices


@dataclass(eq=False)
class Device:
    platform: Platform
    name: str
    max_compute_units: int
    global_mem_size: int
    host_unified_memory: bool = False
    type: int = cl.device_type.GPU

    def __post_init__(self):
        self.platform.devices.append(self)


@pytest.fixture
def choose(monkeypatch):
    platforms = pocl, intel, amd, nvidia = [*map(Platform, ("PoCL", "Intel", "AMD", "NVIDIA"))]
    Device(pocl, "cpu", 256, 512, True, cl.device_type.CPU)
    Device(intel, "integrated", 96, 32, True)
    Device(amd, "small card", 64, 4)
    Device(nvidia, "second card", 24, 12)
    Device(nvidia, "first card", 28, 8)
    monkeypatch.setattr(discovery, "_platforms", lambda: platforms)
    monkeypatch.setattr(discovery, "OpenCLDevice", lambda device, *_: device.name)

    def choose(choice):
        monkeypatch.setenv("NNDRIVER_DEVICE", choice)
        return discovery.find_device()

    return choose


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ("", "first card"),
        ("1", "second card"),
        ("intel", "integrated"),
        ("SMALL", "small card"),
        ("nvidia#1", "second card"),
        ("pocl", "cpu"),
    ],
)
def test_which_device_is_taken(choose, choice, name):
    assert choose(choice) == name


@pytest.mark.parametrize("choice", ["2", "-1", "mali", "amd#1", "amd#x"])
def test_a_wrong_choice_lists_the_devices(choose, choice):
    with refused("from 0 to 1 here.*NVIDIA: first card.*Intel: integrated; PoCL: cpu"):
        choose(choice)


def test_a_device_without_long_integers_is_not_used(opencl_backend, monkeypatch):
    monkeypatch.setattr(probes, "_LONG", "no_such_type wide;")
    with refused("it has no 64-bit integers", "DEVICE_UNAVAILABLE"):
        discovery.find_device()


def test_a_driver_that_cuts_loops_short_is_announced(opencl_backend, monkeypatch, caplog):
    device = opencl_backend.opencl
    probes.probe(device.queue, device.compiler, is_gpu=False)
    assert ("ends long loops early" in caplog.text) == ("llvmpipe" in device.name)
    monkeypatch.setattr(probes, "_LONG_LOOP", probes._LONG_LOOP.replace("< 70000", "< 65535"))
    probes.probe(device.queue, device.compiler, is_gpu=False)
    assert "ends long loops early" in caplog.text


def test_extensions_that_the_device_lists_are_used(opencl_backend):
    device = opencl_backend.opencl
    listed, found = set(device.queue.device.extensions.split()), device.hardware
    assert (found.has_half, bool(found.dot_extension), bool(found.subgroup_extension)) == tuple(
        bool(listed & {*names}) and not found.has_ptx
        for names in (["cl_khr_fp16"], probes._DOT_PRODUCTS, probes._SUBGROUPS)
    )


def test_an_unwritable_home_folder_gets_the_right_advice(opencl_backend, tmp_path):
    if "Portable Computing" not in opencl_backend.opencl.queue.device.platform.name:
        pytest.skip("only PoCL needs a cache to start")
    (home := tmp_path / "a file").touch()  # Root can write to any folder.
    names = {k: v for k, v in os.environ.items() if k not in ("XDG_CACHE_HOME", "POCL_CACHE_DIR")}
    command, names["HOME"] = [sys.executable, "-m", "nndriver", "devices"], str(home)
    shown = subprocess.run(command, env=names, capture_output=True, text=True, check=True)
    assert "XDG_CACHE_HOME" in shown.stdout + shown.stderr
    assert "install pocl" not in shown.stdout + shown.stderr


def test_the_context_that_was_made_in_the_background_is_the_one_used(opencl_backend, monkeypatch):
    made, make = [], preloading._first_context
    monkeypatch.setattr(preloading, "_first_context", lambda x: made.append(make(x)) or made[0])
    assert OpenCLBackend.begin_opening()().opencl.context is made[0] is not None


def test_the_environment_at_the_start_of_opening_counts(opencl_backend, monkeypatch, tmp_path):
    monkeypatch.setenv("NNDRIVER_CACHE_DIR", str(tmp_path))
    finish = OpenCLBackend.begin_opening()
    monkeypatch.setenv("NNDRIVER_CACHE_DIR", "")
    monkeypatch.setenv("NNDRIVER_DEVICE", "no such device")
    assert finish().device == opencl_backend.device
    assert any(tmp_path.rglob("*.entry"))
    with refused("no such device", "DEVICE_UNAVAILABLE"):
        nndriver.open("opencl")


def test_a_child_that_is_forked_while_the_device_opens_runs_on_the_cpu(opencl_backend):
    program = """
import os, sys, nndriver
device = nndriver.open()
if not (child := os.fork()):
    sys.exit([each.name for each in device.get_capabilities().backends] != ["litert", "reference"])
sys.exit(os.waitpid(child, 0)[1] != 0)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
