"""Kernels update a variable where it lies, unless a copy is needed to keep it right."""

import pytest

from tests.backends.opencl.stateful_graphs import STEPS, assert_streams_agree


@pytest.mark.parametrize("name", STEPS)
def test_results_failures_and_copies(opencl_backend, change_hardware, name):
    change_hardware(resident_groups=0)
    build, copies = STEPS[name]
    plan = assert_streams_agree(opencl_backend, build()).loaded.plan
    assert sum(each.offset is not None for each in plan.variables) == copies
