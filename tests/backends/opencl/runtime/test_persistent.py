"""Runs `persistent_cases` on a GPU that has persistent kernels, or else on Oclgrind.

PoCL 3.1 miscompiles their frame, which has barriers in a switch in a loop.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.opencl.kernels.test_oclgrind import pytestmark as needs_oclgrind


# To Oclgrind, any exchange between groups is a race. Only the stalled run has several.
@pytest.mark.parametrize(("cases", "checks"), [("not stalled", ["--data-races"]), ("stalled", [])])
def test_persistent_kernels(opencl_backend, tmp_path, cases, checks):
    log = tmp_path / "oclgrind.log"
    log.touch()
    file = Path(__file__).with_name("persistent_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file, "-k", cases]
    if not opencl_backend.opencl.hardware.resident_groups:
        if needs_oclgrind.args[0]:
            pytest.skip(needs_oclgrind.kwargs["reason"])
        command = ["oclgrind", *checks, "--log", log, *command]
    subprocess.run(command, check=True)
    assert log.read_text()[:3000] == ""
