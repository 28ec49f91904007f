import pytest


@pytest.fixture(params=["reference", "opencl"])
def exact(request):
    """Each backend whose integers are defined bit for bit."""
    return request.getfixturevalue(request.param)
