import gc
import os
from dataclasses import replace
from pathlib import Path

import pytest

import nndriver
from nndriver.backend.discovery import start_backends
from nndriver.engine.device import LocalDevice

# Tests change how kernels are written, which a cached plan or a user's tuning would hide.
os.environ["NNDRIVER_CACHE_DIR"] = ""
os.environ["NNDRIVER_STORE"] = ""
for name in ("TOKEN", "TLS_CA", "TLS_CERT", "TLS_KEY"):
    os.environ.pop(f"NNDRIVER_{name}", None)
os.environ["NNDRIVER_TUNING_DIR"] = str(Path(__file__).parent / "no-tuning")


@pytest.fixture
def no_garbage():
    """What earlier tests left in cycles would change `budget.bytes_in_use()` when it is freed."""
    gc.collect()


@pytest.fixture(scope="session")
def opencl_backend():
    try:
        return start_backends(["opencl"])["opencl"]
    except nndriver.DriverError as error:
        if os.environ.get("NNDRIVER_REQUIRE_OPENCL"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def opencl(opencl_backend):
    return LocalDevice({"opencl": opencl_backend})


@pytest.fixture(scope="session")
def reference():
    return nndriver.open(["reference"])


class _TakenApart(LocalDevice):
    """LiteRT as it runs behind another backend: on translated nodes, and not on the whole file."""

    def prepare(self, model, **options):
        return super().prepare(replace(model, whole_file=None), **options)


@pytest.fixture(scope="session")
def litert():
    return _TakenApart(start_backends(["litert"]))


@pytest.fixture(params=["reference", "opencl", "litert"])
def device(request):
    return request.getfixturevalue(request.param)
