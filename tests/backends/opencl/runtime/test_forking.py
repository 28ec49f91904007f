"""A forked child is refused at once, and harms neither itself nor its parent."""

import subprocess
import sys
from pathlib import Path

ONLY_IMPORTED = """
import os, nndriver, nndriver_opencl
if not (child := os.fork()):
    nndriver.open("opencl").close()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


def run_python(*arguments):
    command, root = [sys.executable, *arguments], Path(__file__).parents[4]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


def test_a_child_cannot_use_its_parents_opencl(opencl):
    run_python("-m", "tests.backends.opencl.runtime.forking_parent")


def test_a_child_may_be_the_first_to_start_opencl(opencl):
    run_python("-c", ONLY_IMPORTED)
