"""One device, reached in process, through shared memory, and over gRPC alone."""

import pytest

import nndriver
from nndriver.engine.device import LocalDevice
from nndriver.server.server import Server
from nndriver.transport.address import Address
from tests.support.service import Watched


@pytest.fixture
def backend():
    watched = Watched()
    yield watched
    watched.may_finish.set()


@pytest.fixture
def local(backend):
    """One run at a time, so that a held run makes the others wait."""
    return LocalDevice({"watched": backend}, concurrent_runs=1)


@pytest.fixture
def server(local, backend):
    with Server(local, Address.parse("127.0.0.1:0")) as server:
        yield server
        backend.may_finish.set()


@pytest.fixture
def near(server):
    with nndriver.connect(str(server.address), reconnect=0.1) as device:
        yield device


@pytest.fixture
def far(server):
    with nndriver.connect(str(server.address), shared_memory=False, reconnect=0.1) as device:
        yield device


@pytest.fixture(params=["near", "far"])
def remote(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["local", "near", "far"])
def anywhere(request):
    return request.getfixturevalue(request.param)
