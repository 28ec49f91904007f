import pytest

from nndriver import hal
from tests.hal.driving import PATIENCE
from tests.support.service import running_service


@pytest.fixture(scope="session")
def address():
    with running_service("-c", "CpuRef") as (address, _):
        yield address


@pytest.fixture(scope="session")
def driver(address):
    with hal.IDevice(address, PATIENCE) as device:
        yield device


@pytest.fixture(scope="session")
def far_driver(address):
    """The same service, as a client on another host reaches it."""
    with hal.IDevice(address, PATIENCE, shared_memory=False) as device:
        yield device


@pytest.fixture(params=["driver", "far_driver"])
def any_driver(request):
    return request.getfixturevalue(request.param)
