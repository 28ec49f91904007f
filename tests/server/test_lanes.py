"""Plain `execute` through borrowed bursts."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nndriver
from nndriver.client import lanes
from nndriver.client.burst import SharedBurst
from nndriver.engine.device import LocalDevice
from nndriver.server.calls import sessions
from nndriver.server.frontends.driver.servicer import Servicer
from nndriver.server.server import Server
from nndriver.transport import channel
from nndriver.transport.address import Address
from tests.support.backends import Picky
from tests.support.models import negation, refused
from tests.support.service import eventually

X = np.float32([1, 2, 3, 4])


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """One for each Execute that reaches the service over gRPC."""
    seen, execute = [], Servicer.Execute
    monkeypatch.setattr(Servicer, "Execute", lambda *given: (seen.append(1), execute(*given))[1])
    return seen


def warm(prepared, x=X):
    for step in range(lanes.RUNS_BEFORE_A_LANE + 2):
        np.testing.assert_array_equal(prepared.execute([x + step])[0], -x - step)
    return prepared


def takes_a_lane(prepared, calls, x=X):
    before = len(calls)
    np.testing.assert_array_equal(prepared.execute([x])[0], -x)
    return len(calls) == before


def test_only_plain_runs_on_this_host_leave_grpc(near, far, calls):
    prepared = warm(near.prepare(negation()))
    assert len(calls) == lanes.RUNS_BEFORE_A_LANE
    prepared.execute([X], output_sizes=[16])
    assert len(calls) == lanes.RUNS_BEFORE_A_LANE + 1
    assert not takes_a_lane(warm(far.prepare(negation())), calls)


def test_a_lane_outlives_a_bad_request(near, calls):
    prepared = warm(near.prepare(negation()))
    with refused(r"input 0 \('x'\): it must have shape \[4\], not \[3\]"):
        prepared.execute([X[:3]])
    assert takes_a_lane(prepared, calls)


def test_a_fallback_in_a_lane_warns(calls):
    device = LocalDevice({"small": Picky(fails=lambda g: g.inputs[0].size > 2), "any": Picky()})
    with Server(device, Address.parse("localhost:0")) as server:
        prepared = warm(nndriver.connect(str(server.address)).prepare(negation([0])), X[:2])
        with pytest.warns(nndriver.FallbackWarning, match="small failed"):
            assert takes_a_lane(prepared, calls)
        assert prepared.placement == ["any"]


def test_lanes_do_not_keep_a_model(near, backend):
    models = [warm(near.prepare(negation([size])), X[:size]) for size in (2, 3, 4)]
    models[0].release()
    assert len(backend.alive) == 2
    with refused("released"):
        models[0].execute([X[:2]])
    gc.disable()
    try:
        del models[1]
        assert eventually(lambda: len(backend.alive) == 1)
    finally:
        gc.enable()
    near.close()
    assert eventually(lambda: not backend.alive)
    with refused("closed", "DEVICE_UNAVAILABLE"):
        models[1].execute([X])


@pytest.mark.parametrize("ending", ["release", "close"])
def test_a_run_in_flight_outlives_a_release_and_not_a_close(near, backend, ending):
    prepared = warm(near.prepare(negation()))
    backend.running.clear()
    backend.may_finish.clear()
    with ThreadPoolExecutor() as threads:
        result = threads.submit(prepared.execute, [X])
        assert backend.running.wait(60)
        if ending == "release":
            prepared.release()
            backend.may_finish.set()
            np.testing.assert_array_equal(result.result(60)[0], -X)
        else:
            near.close()
            with refused("device has been closed", "DEVICE_UNAVAILABLE"):
                result.result(20)
            backend.may_finish.set()
    assert eventually(lambda: not backend.alive)


def test_a_session_has_few_lanes_and_an_unused_model_gives_way(near, calls, monkeypatch):
    monkeypatch.setattr(lanes, "_STALE_SECONDS", 3600)
    models = [warm(near.prepare(negation())) for _ in range(lanes.MOST_LANES + 1)]
    assert [takes_a_lane(each, calls) for each in models] == [True] * lanes.MOST_LANES + [False]
    assert isinstance(models[-1].burst(), SharedBurst)
    monkeypatch.setattr(lanes, "_STALE_SECONDS", 0)
    assert takes_a_lane(models[-1], calls)


def test_a_refused_lane_leaves_grpc(near, calls, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSION_DESCRIPTORS", 0)
    assert not takes_a_lane(warm(near.prepare(negation())), calls)


def test_more_threads_than_lanes(near):
    prepared, together = warm(near.prepare(negation())), threading.Barrier(24)

    def work(number):
        together.wait(60)
        warm(prepared, X * number)

    with ThreadPoolExecutor(24) as threads:
        list(threads.map(work, range(24)))


def test_an_interrupted_run_leaves_no_answer_for_the_next(near, monkeypatch):
    prepared, take, main = (
        warm(near.prepare(negation())),
        channel.Channel.take,
        threading.get_ident(),
    )

    def interrupted(self):
        if threading.get_ident() == main:
            raise KeyboardInterrupt
        return take(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(channel.Channel, "take", interrupted)
        prepared.execute([X * 100])
    warm(prepared)


def test_another_process_neither_uses_nor_ends_a_lane(near, calls, monkeypatch):
    """gRPC does not survive a real fork."""
    prepared, child = warm(near.prepare(negation())), os.getpid() + 1
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: child)
        assert not takes_a_lane(prepared, calls)
        for lane in prepared.binding.session.lanes:
            lane.hang_up()
    assert takes_a_lane(prepared, calls)
