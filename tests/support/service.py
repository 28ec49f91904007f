"""A real service in a process of its own."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager

NNDRIVER = [sys.executable, "-m", "nndriver"]


@contextmanager
def running_service(*options):
    """Gives (address, process)."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/nn.sock"
        process = subprocess.Popen([*NNDRIVER, "serve", "--listen", address, *options])
        try:
            yield address, process
        finally:
            process.kill()
            process.wait()
