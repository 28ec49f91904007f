"""A worker that crashes, hangs or is killed is replaced, and the service goes on."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import nndriver
from nndriver import ErrorStatus
from nndriver.server.supervision.crash_history import CRASHES_BEFORE_REFUSAL
from tests.server.supervision import faulty
from tests.support.models import Builder, negation
from tests.support.service import eventually

UNAVAILABLE = ErrorStatus.DEVICE_UNAVAILABLE


def unary(operation, dimensions=(4,)):
    builder = Builder()
    return builder.model(builder.op(operation, builder.input(dimensions)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("where", [{}, {"listen": "127.0.0.1:0"}], ids=["socket", "port"])
def test_a_killed_worker_fails_the_call_in_flight_and_comes_back(start, where):
    service = start(**where)
    with ThreadPoolExecutor() as threads:
        in_flight = threads.submit(service.outcome, negation(), faulty.HANG)
        assert eventually((service.signs / "running").exists)
        service.workers()[0].kill()
        assert in_flight.result().status is UNAVAILABLE
    assert service.outcome(negation()) == -1
    assert (service.restarts(cause="killed"), service.restarts()) == (1, 1)


def test_hung_runs_end_the_worker_and_only_they(start):
    service = start("--limit", "run_seconds=2", "--limit", "prepare_seconds=6")
    assert service.outcome(negation(), faulty.DAWDLE) == -faulty.DAWDLE
    assert service.outcome(unary("ABS", [0])) == 1  # Its run compiles for 3 s.
    assert service.outcome(negation(), faulty.FAIL).status is ErrorStatus.GENERAL_FAILURE
    assert service.restarts() == 0
    for model, order in (
        (negation(), faulty.HANG),
        (negation(), faulty.HANG_WITH_THE_GIL),
        (unary("EXP"), 1),
    ):
        assert service.outcome(model, order).status is UNAVAILABLE
        assert service.outcome(negation()) == -1
    assert service.restarts(cause="hang") == 3
    causes = [each["event"].split()[-1] for each in service.log if "models" in each]
    assert causes == ["run_seconds=2", "run_seconds=2", "prepare_seconds=6"]


def test_a_worker_that_stops_answering_is_replaced(start):
    service = start("--limit", "run_seconds=1")
    assert service.outcome(negation()) == -1
    service.workers()[0].suspend()
    assert eventually(lambda: service.restarts(cause="hang"))
    assert service.outcome(negation()) == -1


def test_a_model_that_keeps_crashing_is_refused(start):
    service = start()
    for order in (faulty.CRASH, faulty.LOSE_THE_DEVICE, faulty.CRASH):
        assert service.outcome(negation(), order).status is UNAVAILABLE
    assert "keeps crashing" in service.outcome(negation()).message
    assert service.outcome(unary("SQRT")) == 1
    assert (service.restarts(cause="device"), service.restarts()) == (1, CRASHES_BEFORE_REFUSAL)


def test_crashes_in_a_support_query_count_as_well(start):
    service = start()
    for status in (*[UNAVAILABLE] * CRASHES_BEFORE_REFUSAL, ErrorStatus.GENERAL_FAILURE):
        with service.connect() as device, pytest.raises(nndriver.DriverError) as caught:
            device.get_supported_operations(unary("FLOOR"))
        assert caught.value.status is status
    assert "keeps crashing" in service.outcome(unary("FLOOR")).message
    assert service.restarts() == CRASHES_BEFORE_REFUSAL


def test_a_device_that_is_gone_is_awaited(start):
    service = start(compute="faulty,reference")
    (service.signs / "absent").touch()
    service.workers()[0].kill()
    assert eventually(lambda: any("the device has gone" in each["event"] for each in service.log))
    assert (service.get("/readyz")[0], service.get("/livez")[0]) == (503, 200)
    (service.signs / "absent").unlink()
    assert service.outcome(negation()) == -1
    assert eventually(lambda: service.get("/readyz")[0] == 200)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains(start, number):
    service = start()
    (worker,) = service.workers()
    with service.connect() as device:
        in_flight = device.prepare(negation()).execute_async([np.float32([faulty.DAWDLE] * 4)])
        assert eventually((service.signs / "running").exists)
        service.process.send_signal(number)
        assert in_flight.result()[0][0] == -faulty.DAWDLE
    assert service.process.wait(60) == 0
    assert has_ended(worker)
    assert not [*Path(service.address.removeprefix("unix:")).parent.iterdir()]


def test_a_worker_ends_with_its_supervisor(start):
    service = start()
    (worker,) = service.workers()
    service.process.kill()
    assert eventually(lambda: has_ended(worker))
