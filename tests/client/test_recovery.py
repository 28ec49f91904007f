"""A client whose service goes, and comes back."""

import asyncio
import gc
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nndriver
from nndriver.client.aio import AsyncPreparedModel
from nndriver.client.hal_requests import Argument, Request
from nndriver.server.calls.service import DriverService
from nndriver.server.monitoring.watch import Verdicts, Watch
from nndriver.server.settings import Settings
from nndriver.transport.memory import SharedMemory, place_of
from tests.formats.tflite.stateful import STATEFUL
from tests.support.models import negation, noise, refused
from tests.support.nets import built
from tests.support.replica import ONE, Replica, counter
from tests.support.service import eventually

X = noise((10_000,))


def steady(prepared):
    prepared.execute([X])
    return prepared.execute


WAYS = {
    "call": lambda p: lambda x: p.execute(x, output_sizes=[X.nbytes]),
    "steady": steady,
    "timed": lambda p: lambda x: p.execute_timed(x)[0],
    "async": lambda p: lambda x: p.execute_async(x).result(60),
    "async with a timeout": lambda p: lambda x: p.execute_async(x, timeout=60).result(60),
    "asyncio": lambda p: lambda x: asyncio.run(AsyncPreparedModel(p).execute(x)),
    "burst": lambda p: p.burst().execute,
    "stream without state": lambda p: p.stream().execute,
}


@pytest.fixture
def prepares(monkeypatch):
    """For each Prepare that arrives, whether it carries the model."""
    seen, prepare = [], DriverService.Prepare

    def noting(self, request, caller):
        seen.append(request.HasField("model"))
        return prepare(self, request, caller)

    monkeypatch.setattr(DriverService, "Prepare", noting)
    return seen


@pytest.fixture
def replica(prepares):
    with Replica() as replica:
        yield replica


@pytest.fixture(params=[True, False], ids=["near", "far"])
def device(request, replica):
    with nndriver.connect(
        str(replica.address), shared_memory=request.param, reconnect=60
    ) as device:
        yield device


@pytest.fixture
def threads():
    """Not joined: after a failure they may be waiting for a device that is closed only later."""
    yield (threads := ThreadPoolExecutor(8))
    threads.shutdown(wait=False)


def assert_negates(run, x=X):
    np.testing.assert_array_equal(run([x])[0], -x)


def restart(replica, **options):
    replica.vanish()
    replica.start(**options)


def after_a_crash_in(prepared):
    digest = prepared.model.binding.key.partition(":")[2]
    return Watch(verdicts=Verdicts(interrupted=frozenset([digest]), cause="crashed"))


@pytest.mark.parametrize("way", WAYS)
def test_a_run_in_flight_is_repeated(replica, device, threads, way):
    prepared = device.prepare(negation(X.shape))
    run = WAYS[way](prepared)
    replica.hold_runs()
    result = threads.submit(assert_negates, run)
    assert replica.backend.running.wait(60)
    restart(replica, name="successor")
    result.result(60)
    assert prepared.placement == ["successor"]
    for step in range(3):
        assert_negates(run, X + step)
    prepared.release()
    del run
    assert eventually(lambda: not replica.backend.alive)


@pytest.mark.parametrize("way", ["call", "steady", "async", "burst"])
def test_only_a_run_that_may_have_caused_a_crash_fails(replica, device, threads, way):
    prepared, idle = (device.prepare(negation(X.shape)) for _ in range(2))
    run, idle_run = WAYS[way](prepared), WAYS[way](idle)
    assert_negates(idle_run)
    # A slot that the service still polls cannot tell that its next run never began.
    assert eventually(lambda: not replica.server.listener._poller.awake)
    replica.hold_runs()
    result = threads.submit(run, [X])
    assert replica.backend.running.wait(60)
    restart(replica, watch=after_a_crash_in(prepared))
    assert eventually(lambda: not idle.model.binding.session.is_open)
    with refused("the worker crashed during this call", "DEVICE_UNAVAILABLE"):
        result.result(60)
    assert not replica.backend.seen
    assert_negates(idle_run)
    assert_negates(run)


def test_a_crash_is_not_repeated_with_a_handle_that_another_thread_got(replica, device, threads):
    prepared, may_go_on = device.prepare(negation(X.shape)), threading.Event()
    current = prepared.model.current

    def delayed(may_prepare=False, interrupted=False):
        assert not interrupted or may_go_on.wait(60)
        return current(may_prepare, interrupted)

    prepared.model.current = delayed
    replica.hold_runs()
    result = threads.submit(prepared.execute, [X])
    assert replica.backend.running.wait(60)
    restart(replica, watch=after_a_crash_in(prepared))
    assert eventually(lambda: not prepared.model.binding.session.is_open)
    assert_negates(prepared.execute)
    may_go_on.set()
    with refused("the worker crashed", "DEVICE_UNAVAILABLE"):
        result.result(60)


def test_a_device_waits_for_its_service(replica, device, threads):
    device.prepare(negation())
    replica.vanish()
    results = [
        threads.submit(device.get_capabilities),
        threads.submit(device.get_supported_operations, negation()),
        threads.submit(device.prepare, negation(X.shape)),
        threads.submit(device.host_array, 2**20, np.uint8),
    ]
    replica.start(name="successor")
    capabilities, supported, prepared, array = (each.result(60) for each in results)
    assert (capabilities.backends[0].name, supported, array.size) == ("successor", [True], 2**20)
    assert_negates(prepared.execute)


@pytest.mark.parametrize(("has_store", "expected"), [(True, [False]), (False, [False, True])])
def test_many_threads_prepare_once_and_by_key_first(
    prepares, threads, tmp_path, has_store, expected
):
    with Replica(Settings(store_folder=tmp_path if has_store else None)) as replica:
        prepared = nndriver.connect(str(replica.address)).prepare(negation(X.shape))
        replica.vanish()
        assert eventually(lambda: not prepared.model.binding.session.is_open)
        prepares.clear()
        results = [threads.submit(assert_negates, prepared.execute, X + step) for step in range(8)]
        futures = [prepared.execute_async([X]) for _ in range(50)]
        replica.start()
        for each in results + futures:
            each.result(60)
        assert prepares == expected


def test_a_burst_and_a_host_array_are_shared_again(replica):
    with nndriver.connect(str(replica.address)) as device:
        x = device.host_array(100_000, np.float32)
        x[...] = noise(x.shape)
        burst = device.prepare(negation(x.shape)).burst()
        for _ in range(2):
            restart(replica)
            for _ in range(3):
                x += 1
                assert_negates(burst.execute, x)
            assert place_of(x)[0] in device._connection.session().slots.pools._handles
        burst.close()
        with refused("closed"):
            burst.execute([x])


@pytest.mark.parametrize("way", ["call", "steady", "async", "burst"])
def test_a_recovered_model_is_freed_when_dropped(replica, device, way):
    run = WAYS[way](device.prepare(negation(X.shape)))
    gc.disable()
    try:
        replica.vanish()
        assert eventually(lambda: not device._connection._session.is_open)
        replica.start()
        assert_negates(run)
        assert replica.backend.alive
        del run
        assert eventually(lambda: not replica.backend.alive)
    finally:
        gc.enable()


@pytest.mark.parametrize("way", ["call", "steady", "async", "burst"])
def test_patience_ends_and_a_later_call_still_recovers(replica, way):
    with nndriver.connect(str(replica.address), reconnect=0.1) as device:
        run = WAYS[way](device.prepare(negation(X.shape)))
        replica.vanish()
        with refused(f"{replica.address}.*not back within 0.1 s", "DEVICE_UNAVAILABLE"):
            run([X])
        replica.start()
        device._connection._reconnect = 60
        assert_negates(run)


def test_patience_ends_on_a_port_that_never_answers(replica):
    with nndriver.connect(str(replica.address), reconnect=0.2) as device:
        prepared = device.prepare(negation(X.shape))
        replica.vanish()
        silent = socket.create_server((replica.address.host, replica.address.port))
        assert eventually(lambda: not prepared.model.binding.session.is_open)
        with silent, refused("not back within 0.2 s", "DEVICE_UNAVAILABLE"):
            prepared.execute([X])


def test_recovery_can_be_turned_off(replica, threads):
    with nndriver.connect(str(replica.address), reconnect=0) as device:
        prepared = device.prepare(negation(X.shape))
        restart(replica)
        assert eventually(lambda: not threads.submit(device.get_capabilities).exception())
        with refused("has ended", "DEVICE_UNAVAILABLE"):
            prepared.execute([X])
        assert_negates(device.prepare(negation(X.shape)).execute)
    for wrong in (-1, float("nan"), None):
        with refused("reconnect must be"):
            nndriver.connect(str(replica.address), reconnect=wrong)


def test_waiting_ends_with_a_timeout_a_cancel_a_release_or_a_close(replica, device):
    first, second = (device.prepare(negation(X.shape)) for _ in range(2))
    replica.vanish()
    with refused("deadline", "MISSED_DEADLINE_TRANSIENT"):
        first.execute_async([X], timeout=0.1).result(20)
    cancelled, released, closed = (each.execute_async([X]) for each in (first, first, second))
    assert cancelled.cancel()
    first.release()
    with refused("released"):
        released.result(20)
    device.close()
    with refused("has been closed", "DEVICE_UNAVAILABLE"):
        closed.result(20)


def test_a_timeout_does_not_wait_for_a_model_or_stop_it_from_being_prepared(replica, device):
    prepared, may_compile = device.prepare(negation(X.shape)), threading.Event()
    restart(replica)
    compile_now = replica.backend.compile
    replica.backend.compile = lambda graph: may_compile.wait(60) and compile_now(graph)
    device.get_capabilities()
    with refused("deadline", "MISSED_DEADLINE_TRANSIENT"):
        prepared.execute_async([X], timeout=0.5).result(20)
    may_compile.set()
    assert eventually(lambda: prepared.model.binding.session.is_open)


def test_a_request_in_the_hals_form_is_not_repeated(replica, device):
    prepared, memory = device.prepare(negation()), SharedMemory(32)
    request = Request([Argument(0, 0, 16)], [Argument(0, 16, 16)], [memory])
    burst = prepared.burst()
    replica.vanish()
    for runner in (prepared, burst):
        with refused("the call to [^;]*$|failed to connect", "DEVICE_UNAVAILABLE"):
            runner.execute_request(request)


def test_a_stream_says_that_its_state_is_lost_until_it_is_reset(replica, device):
    prepared = device.prepare(counter())
    stream = prepared.stream()
    twin = prepared.stream(sharing=stream)
    assert [each.execute([ONE])[0][0] for each in (stream, twin)] == [0, 1]
    restart(replica)
    assert prepared.execute([ONE])[0][0] == 0
    for each in (stream, stream, twin):
        with refused("state is lost.*reset", "DEVICE_UNAVAILABLE"):
            each.execute([ONE])
    with refused("resource variables cannot be kept", "DEVICE_UNAVAILABLE"):
        stream.reset(keep_resources=True)
    stream.reset()
    assert [each.execute([ONE])[0][0] for each in (stream, twin)] == [0, 1]


def test_a_streams_run_in_flight_is_never_repeated(replica, device, threads):
    stream = device.prepare(counter()).stream()
    replica.hold_runs()
    result = threads.submit(stream.execute, [ONE])
    assert replica.backend.running.wait(60)
    restart(replica)
    with refused("state is lost", "DEVICE_UNAVAILABLE"):
        result.result(60)
    assert not replica.backend.seen
    stream.reset()
    assert stream.execute([ONE])[0][0] == 0


def test_an_interpreter_outlives_a_restart_and_its_state_does_not(replica):
    def started(build):
        content, inputs = built(build)
        interpreter = nndriver.Interpreter(model_content=content, server=str(replica.address))
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], inputs[0])
        return interpreter

    def invoke(interpreter):
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).tolist()

    stateless, stateful = started(lambda n: n.op("NEG", n.input((4,)))), started(STATEFUL["lstm"])
    first = invoke(stateless), invoke(stateful)
    restart(replica)
    assert invoke(stateless) == first[0]
    with refused("state is lost", "DEVICE_UNAVAILABLE"):
        stateful.invoke()
    stateful.reset_all_variables()
    assert invoke(stateful) == first[1] != invoke(stateful)
