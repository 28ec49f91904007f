"""Elementwise kernels, against a copy on the device."""

from functools import partial

import numpy as np
import pyopencl as cl
from worker import Worker

import nndriver
from nndriver_opencl.runtime.discovery import find_device
from sections.common import WrongOutput

_EXACT = {"NEG": np.negative, "RSQRT": lambda x: 1 / np.sqrt(x)}


def rows(settings):
    with Worker(settings.row_seconds) as worker:
        for name in _EXACT:
            yield name, partial(worker.call, _compare, settings, name)


def _compare(settings, name):
    """The kernel's own time: host to host, the bus sets the pace and not the device's memory."""
    size = settings.bandwidth_mib * 2**20
    values = np.random.default_rng(0).random(size // 4, np.float32) + np.float32(0.5)
    tensor = {"type": "TENSOR_FLOAT32", "dimensions": [values.size]}
    operands = [{**tensor, "lifetime": f"SUBGRAPH_{role}"} for role in ("INPUT", "OUTPUT")]
    operations = [{"type": name, "inputs": [0], "outputs": [1]}]
    graph = {"operands": operands, "operations": operations, "inputs": [0], "outputs": [1]}
    settings.use_folders(name)
    with nndriver.open(["opencl"]) as device:
        prepared = device.prepare(nndriver.Model.from_dict({"main": graph}))
        if (
            not (error := np.abs(prepared.execute([values])[0] - _EXACT[name](values)).max())
            <= 1e-6
        ):
            raise WrongOutput(f"an element is off by {error}")
        timings = [prepared.execute_timed([values], kernels=True)[1] for _ in range(5)]
    kernel = float(np.median([timing.kernels[0].duration_ns for timing in timings]))
    copy = _copy_nanoseconds(values)
    return {
        "gb_per_s": 2 * size / kernel,
        "copy_gb_per_s": 2 * size / copy,
        "share": copy / kernel,
        "host_to_host_ms": float(np.median([timing.driver_ns for timing in timings])) / 1e6,
    }


def _copy_nanoseconds(values):
    context = find_device().context
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    source, target = (cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values) for _ in "ab")
    events = [cl.enqueue_copy(queue, target, source) for _ in range(12)]
    queue.finish()
    return float(np.median([event.profile.end - event.profile.start for event in events[2:]]))
