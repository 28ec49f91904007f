"""No kernel family reads or writes out of bounds, or races."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not (shutil.which("oclgrind") or os.environ.get("NNDRIVER_REQUIRE_OPENCL")),
    reason="needs Debian's oclgrind",
)


def report(mode, tmp_path):
    """Oclgrind exits with 0 whatever it finds."""
    log = tmp_path / "oclgrind.log"
    script = [sys.executable, "-m", "tests.backends.opencl.kernels.under_oclgrind", mode]
    subprocess.run(
        ["oclgrind", "--data-races", "--log", log, *script],
        cwd=Path(__file__).parents[4],
        check=True,
    )
    return log.read_text()


def test_a_planted_fault_is_seen(tmp_path):
    assert "Invalid read" in report("planted", tmp_path)


def test_every_kernel_family(tmp_path):
    assert report("all", tmp_path)[:3000] == ""
