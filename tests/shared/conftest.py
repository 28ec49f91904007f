from contextlib import ExitStack
from functools import cache

import pytest

import nndriver
from tests.support.service import running_service


@pytest.fixture(scope="session")
def service():
    """Gives a client of a service with that `compute`, started on first use."""
    with ExitStack() as stack:

        @cache
        def start(compute):
            address, _ = stack.enter_context(running_service("--compute", compute))
            return stack.enter_context(nndriver.connect(address, timeout=120))

        yield start
