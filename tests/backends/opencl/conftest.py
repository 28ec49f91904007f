from dataclasses import replace

import pytest

from nndriver_opencl import backend
from nndriver_opencl.kernels import packing
from tests.backends.opencl.plain_mma import with_plain_mma


@pytest.fixture
def change_hardware(opencl_backend, monkeypatch):
    def change(**changes):
        device = opencl_backend.opencl
        monkeypatch.setattr(device, "hardware", replace(device.hardware, **changes))

    return change


@pytest.fixture
def like_a_gpu(opencl, change_hardware):
    """The device under test, given the kernels that a large GPU would get."""
    change_hardware(is_gpu=True, compute_units=132)
    return opencl


@pytest.fixture
def force_tiling(monkeypatch):
    return lambda tiling: monkeypatch.setattr(backend, "tuned_tiling", lambda *_: tiling)


@pytest.fixture(params=["own layout", "common layout"])
def either_layout(request, monkeypatch):
    """Small weights are also packed as large ones are, unless they have too few channels."""
    if request.param == "common layout":
        monkeypatch.setattr(packing, "_COMMON_FROM_BYTES", 0)
        monkeypatch.setattr(packing, "_ALWAYS_COMMON_FROM_BYTES", 0)
    return request.param


@pytest.fixture
def workloads(opencl_backend, monkeypatch):
    """Those that the backend compiles during the test."""
    made, compile_graph = [], opencl_backend.compile

    def compile_and_keep(graph):
        made.append(compile_graph(graph))
        return made[-1]

    monkeypatch.setattr(opencl_backend, "compile", compile_and_keep)
    return made


@pytest.fixture
def with_tensor_cores(like_a_gpu, opencl_backend, change_hardware, monkeypatch):
    device = opencl_backend.opencl
    if not device.hardware.has_tensor_cores:
        change_hardware(has_tensor_cores=True)
        build = device.compiler._build
        monkeypatch.setattr(device.compiler, "_build", lambda text: build(with_plain_mma(text)))
    return like_a_gpu
