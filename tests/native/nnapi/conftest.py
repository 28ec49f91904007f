import pytest

from nndriver.server.settings import Settings
from tests.support import native, nnapi


@pytest.fixture(scope="module")
def server(reference):
    if not native.build.compiler():
        pytest.skip("there is no C compiler")
    with nnapi.serving(reference, Settings(unsupported_operations=frozenset({1}))) as server:
        yield server


@pytest.fixture
def app(server):
    with nnapi.App() as app:
        yield app
