"""What needs a service of its own: one that is short of memory, and one of another build."""

import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import nndriver
from nndriver import hal
from nndriver.hal import BufferDesc, BufferRole, ErrorStatus
from tests.hal import cases
from tests.hal.cases import floats, request_of
from tests.hal.driving import PATHS, PATIENCE, prepare, private_names, run, serving, status_of
from tests.support.models import I32, Builder
from tests.support.service import worker_of

EXHAUSTED = ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT


def sum_of_copies():
    b = Builder()
    copies = b.op("TILE", b.input([1]), b.input([1], I32))
    return cases.hal_model(cases.finished(b, (b.op("REDUCE_SUM", copies, [0], True), [1])))


def request_for(copies):
    return request_of([np.float32([2]), np.int32([copies])], [4])


def allow_only(process, spare_bytes):
    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + spare_bytes
    resource.prlimit(process.pid, resource.RLIMIT_AS, (limit, limit))


def test_a_run_that_lacks_memory_says_so_and_the_next_one_works():
    with (
        private_names(),
        serving("small", "-c", "CpuRef") as process,
        hal.getService("small", PATIENCE) as device,
    ):
        prepared = prepare(device, sum_of_copies())
        allow_only(worker_of(process), 2**30)
        for path in PATHS:
            assert status_of(run, path, prepared, request_for(2**29 - 1)) is EXHAUSTED
            run(path, prepared, request := request_for(3))
            assert floats(request) == [6]


def test_a_buffer_that_the_device_cannot_hold(opencl_backend):
    if "Portable Computing" not in opencl_backend.opencl.context.devices[0].platform.name:
        pytest.skip("only PoCL can be told to have little memory")
    with (
        private_names(),
        serving("small", "-c", "GpuAcc", env=os.environ | {"POCL_MEMORY_LIMIT": "1"}),
        hal.getService("small", PATIENCE) as device,
    ):
        models, roles = [prepare(device, cases.unary(dimensions=[0]))], [BufferRole(0, 0)]
        status = status_of(device.allocate, BufferDesc([2**29]), models, roles, [])
        assert status is ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT  # No buffer may be that large.
        assert device.allocate(BufferDesc([4]), models, roles, []).token > 0


def test_another_build_has_another_version_string(driver, tmp_path):
    shutil.copytree(Path(nndriver.__file__).parent, tmp_path / "nndriver")
    with (tmp_path / "nndriver" / "errors.py").open("a") as source:
        source.write("# Changed.\n")
    with (
        private_names(),
        serving("other", "-c", "CpuRef", env=os.environ | {"PYTHONPATH": str(tmp_path)}),
        hal.getService("other", PATIENCE) as other,
    ):
        assert other.getVersionString() != driver.getVersionString()
