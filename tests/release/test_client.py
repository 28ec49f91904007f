"""The released Python client, against today's service."""

import pytest

from tests.support.service import worker_of

SCENARIOS = [
    "queries",
    "tflite_files",
    "borrowed_bursts",
    "large_tensors",
    "host_arrays",
    "bursts",
    "asynchrony",
    "streams",
    "output_sizes",
    "no_shared_memory",
    "hal_calls",
]


@pytest.fixture(scope="module")
def service(today):
    with today.serving("-c", "reference") as started:
        yield started


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_released_client(released, service, models, scenario):
    released.run("client.py", scenario, service.address, models)


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"], ids=["socket", "port"])
def test_it_recovers_from_a_killed_worker(released, today, models, listen):
    with today.serving("-c", "reference", listen=listen) as service:
        released.run(
            "client.py", "recovery", service.address, models, worker_of(service.process).pid
        )
