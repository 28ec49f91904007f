"""Kernels update a variable where it lies, unless a copy is needed to keep it right."""

import pytest

from nndriver.backend.discovery import start_backends
from nndriver_opencl import backend
from tests.backends.opencl.stateful_graphs import STEPS, assert_streams_agree


@pytest.mark.parametrize("name", STEPS)
def test_results_failures_and_copies(opencl_backend, change_hardware, name):
    change_hardware(resident_groups=0)
    build, copies = STEPS[name]
    plan = assert_streams_agree(opencl_backend, build()).loaded.plan
    assert sum(each.offset is not None for each in plan.variables) == copies


def test_a_cached_plan_keeps_its_variables(opencl, tmp_path, monkeypatch):
    monkeypatch.setenv("NNDRIVER_CACHE_DIR", str(tmp_path))
    build, _ = STEPS["swap"]
    start_backends("opencl")["opencl"].compile(build())
    monkeypatch.delattr(backend, "schedule")
    assert_streams_agree(start_backends("opencl")["opencl"], build())
