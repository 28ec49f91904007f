import pytest

import nndriver
from tests.support.service import running_service


@pytest.fixture(scope="package")
def service():
    with running_service("-c", "litert") as (address, _):
        nndriver.connect(address, timeout=60).close()
        yield address
