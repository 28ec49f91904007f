from dataclasses import replace

import pytest


@pytest.fixture
def like_a_gpu(opencl, opencl_backend, monkeypatch):
    """The device under test, given the kernels that a large GPU would get."""
    hardware = replace(opencl_backend.opencl.hardware, is_gpu=True, compute_units=132)
    monkeypatch.setattr(opencl_backend.opencl, "hardware", hardware)
    return opencl
