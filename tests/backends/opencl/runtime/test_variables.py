"""Kernels update a variable where it lies, unless a copy is needed to keep it right."""

import numpy as np
import pytest

from nndriver.backend.discovery import start_backends
from nndriver_opencl import backend
from nndriver_reference import ReferenceBackend
from tests.backends.opencl.stateful_graphs import SHAPE, STEPS, assert_streams_agree
from tests.support.models import assert_agree, noise


@pytest.mark.parametrize("name", STEPS)
def test_results_failures_and_copies(opencl_backend, change_hardware, name):
    change_hardware(resident_groups=0)
    build, copies = STEPS[name]
    plan = assert_streams_agree(opencl_backend, build()).loaded.plan
    assert sum(each.offset is not None for each in plan.variables) == copies


def test_a_patch_into_another_tensor_leaves_the_old_one(opencl_backend):
    graph = STEPS["patch_then_use"][0]()
    inputs = [
        noise(SHAPE),
        np.arange(40, dtype=np.int32),
        noise(SHAPE, seed=1),
        noise(SHAPE, seed=2),
    ]
    held = [opencl_backend.device_tensor(inputs[0].dtype, SHAPE) for _ in range(4)]
    for tensor, array in zip(held[:2], inputs[2:], strict=True):
        tensor.write(array)
    opencl_backend.compile(graph).run_on_device([*inputs[:2], *held[:2]], [None, None, *held[2:]])
    wanted = ReferenceBackend().compile(graph).run(inputs)
    assert_agree([each.read() for each in held], [*inputs[2:], *wanted[2:]])


def test_a_cached_plan_keeps_its_variables(opencl, tmp_path, monkeypatch):
    monkeypatch.setenv("NNDRIVER_CACHE_DIR", str(tmp_path))
    build, _ = STEPS["swap"]
    start_backends("opencl")["opencl"].compile(build())
    monkeypatch.delattr(backend, "schedule")
    assert_streams_agree(start_backends("opencl")["opencl"], build())
