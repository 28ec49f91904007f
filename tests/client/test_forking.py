"""A forked child gets its own right answers, and leaves its parent's alone."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.service import running_service


@pytest.fixture(scope="module")
def address():
    with running_service("--compute", "reference") as (address, _):
        yield address


@pytest.mark.parametrize("where", ["in process", "near", "far"])
def test_every_child_gets_its_own_answers(address, where):
    command = [sys.executable, "-m", "tests.client.forking", where, address]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=200)
