import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.server.supervision.conftest import Service
from tests.support.service import NNDRIVER


@pytest.fixture
def home(tmp_path_factory):
    """Short enough for a socket."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def serve(opencl, home):
    """Starts a real service that keeps everything in its usual place under `home`."""
    ours = ("NNDRIVER_", "XDG_", "PYOPENCL_NO_CACHE")
    environment = {name: each for name, each in os.environ.items() if not name.startswith(ours)}
    environment |= {
        "HOME": str(home),
        "TMPDIR": str(home),
        # The drivers' own caches stay where they are. PoCL cannot build without room in its own.
        "POCL_CACHE_DIR": str(Path.home() / ".cache/pocl/kcache"),
        "CUDA_CACHE_PATH": str(Path.home() / ".nv/ComputeCache"),
    }
    with ExitStack() as cleanup:

        def start(*options, within=(), umask=-1, modules=(), **more):
            fixed = ["--metrics", "127.0.0.1:0", "--log-format", "json", "-c", "opencl"]
            path = os.pathsep.join(map(str, [*modules, *sys.path]))
            process = subprocess.Popen(
                [*within, *NNDRIVER, "serve", *fixed, "-d", home / "dumps", *options],
                stderr=subprocess.PIPE,
                text=True,
                umask=umask,
                env=environment | {"PYTHONPATH": path} | more,
            )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            return Service(process, None)

        yield start
