"""Waits for what `opencl` builds in the background for a model that is in steady use."""

import gc
import time

from nndriver_opencl.runtime.execution import LoadedPlan
from nndriver_opencl.runtime.workload import RUNS_BEFORE_JOINING

_MOST_SECONDS = 60


def reach_steady_state(runs, inputs):
    """`runs` must be those of every model that this process has on `opencl`."""
    for run in runs:
        for _ in range(RUNS_BEFORE_JOINING):
            run(inputs)
    gc.collect()
    end = time.monotonic() + _MOST_SECONDS
    for loaded in (each for each in gc.get_objects() if type(each) is LoadedPlan):
        while loaded.plan.joined and loaded.built.launches is not loaded.plan.joined:
            assert time.monotonic() < end, "the joined launches were never built"
            time.sleep(0.05)
