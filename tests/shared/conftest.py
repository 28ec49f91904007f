from contextlib import ExitStack
from functools import cache

import pytest

import nndriver
from tests.support.service import running_service


@pytest.fixture(scope="session")
def service_address():
    """Gives the address of a service with that `compute`, started on first use."""
    with ExitStack() as stack:
        yield cache(lambda compute: stack.enter_context(running_service("--compute", compute))[0])


@pytest.fixture(scope="session")
def service(service_address):
    """Gives a client of that service, once it is ready."""
    with ExitStack() as stack:

        @cache
        def connect(compute):
            return stack.enter_context(nndriver.connect(service_address(compute), timeout=120))

        yield connect
