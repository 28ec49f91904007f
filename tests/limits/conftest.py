from contextlib import ExitStack

import pytest

import nndriver
from nndriver import limits
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address


@pytest.fixture
def serve():
    """Starts a service in this process under the given limits, and gives a way to connect.

    Those limits hold for a client here too, so tests make their models first.
    """
    with ExitStack() as held:

        def start(compute="reference", store_folder=None, **values):
            device = nndriver.open(compute) if isinstance(compute, str) else compute
            settings = Settings(store_folder=store_folder, limits=limits.Limits(**values))
            held.enter_context(limits.applied(settings.limits))
            server = held.enter_context(Server(device, Address.parse("127.0.0.1:0"), settings))
            address = str(server.address)
            return lambda: held.enter_context(nndriver.connect(address, shared_memory=False))

        yield start
