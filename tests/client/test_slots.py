"""On the service's host, every call goes through shared memory while a slot can be had."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nndriver
from nndriver.client.transports import slots
from nndriver.client.transports.rpc import GrpcTransport
from nndriver.engine.device import LocalDevice
from nndriver.server.calls import sessions
from nndriver.server.server import Server
from nndriver.transport.address import Address
from tests.support.backends import Picky
from tests.support.models import negation, refused
from tests.support.replica import ONE, counter
from tests.support.service import eventually, record_grpc_calls

X = np.float32([1, 2, 3, 4])


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    return record_grpc_calls(monkeypatch, "Execute")


def warm(prepared, x=X):
    for step in range(3):
        np.testing.assert_array_equal(prepared.execute([x + step])[0], -x - step)
    return prepared


def takes_a_slot(prepared, calls, x=X):
    before = len(calls)
    np.testing.assert_array_equal(prepared.execute([x])[0], -x)
    return len(calls) == before


def test_after_connecting_no_call_needs_grpc(near, monkeypatch):
    monkeypatch.setattr(GrpcTransport, "_method", None)
    assert near.get_supported_operations(negation()) == [True]
    with warm(near.prepare(negation())) as prepared:
        assert prepared.execute([X], output_sizes=[16])[0][0] == -1
        assert prepared.execute_async([X]).result(60)[0][0] == -1
        assert prepared.execute_timed([X])[1].driver_ns > 0
    with near.prepare(counter()).stream() as stream:
        assert [stream.execute([ONE])[0][0] for _ in range(2)] == [0, 1]
        stream.reset()


def test_without_shared_memory_every_call_is_grpc(far, calls):
    assert not takes_a_slot(warm(far.prepare(negation())), calls)


def test_a_slot_outlives_a_bad_request(near, calls):
    prepared = warm(near.prepare(negation()))
    with refused(r"input 0 \('x'\): it must have shape \[4\], not \[3\]"):
        prepared.execute([X[:3]])
    assert takes_a_slot(prepared, calls)


def test_a_fallback_in_a_slot_warns(calls):
    device = LocalDevice({"small": Picky(fails=lambda g: g.inputs[0].size > 2), "any": Picky()})
    with Server(device, Address.parse("localhost:0")) as server:
        prepared = warm(nndriver.connect(str(server.address)).prepare(negation([0])), X[:2])
        with pytest.warns(nndriver.FallbackWarning, match="small failed"):
            assert takes_a_slot(prepared, calls)
        assert prepared.placement == ["any"]


def test_slots_do_not_keep_a_model(near, backend):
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


def test_a_session_has_few_slots_and_an_idle_model_gives_way(near, server, calls):
    models = [warm(near.prepare(negation())) for _ in range(slots.MOST_SLOTS + 3)]
    assert all(takes_a_slot(each, calls) for each in models)
    assert len(server.listener.slots) == slots.MOST_SLOTS


def test_slots_of_a_spike_are_closed(near, server, calls, monkeypatch):
    monkeypatch.setattr(slots, "TRIM_SECONDS", 0.05)
    prepared = warm(near.prepare(negation()))
    pool, handle = near._connection.session().slots, prepared.model.binding.handle.name
    taken = [pool.take(handle) for _ in range(10)]
    assert len(server.listener.slots) == 10
    while taken:
        taken.pop()._give_back()
    assert eventually(lambda: sum(each.is_open for each in server.listener.slots) <= 2)
    assert takes_a_slot(prepared, calls)


def test_a_refused_slot_leaves_grpc(near, calls, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSION_DESCRIPTORS", 0)
    assert not takes_a_slot(warm(near.prepare(negation())), calls)


def test_more_threads_than_slots(near):
    prepared, together = warm(near.prepare(negation())), threading.Barrier(48)

    def work(number):
        together.wait(60)
        warm(prepared, X * number)

    with ThreadPoolExecutor(48) as threads:
        list(threads.map(work, range(48)))


def test_an_interrupted_run_leaves_no_answer_for_the_next(near, monkeypatch):
    wait, caller = slots.Slot._wait, threading.current_thread()

    def interrupted(self):
        if threading.current_thread() is caller:  # The cleanup thread waits on slots too.
            raise KeyboardInterrupt
        wait(self)

    prepared = warm(near.prepare(negation()))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(slots.Slot, "_wait", interrupted)
        prepared.execute([X * 100])
    warm(prepared)
