"""Replicas behind haproxy."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import nndriver
from tests.support.balancer import SHIPPED, balancing, plain
from tests.support.models import I32, Builder, negation, noise, refused
from tests.support.replica import ONE, Replica, counter
from tests.support.service import eventually, record_grpc_calls

X = noise((10_000,))
RUNS = 12


@pytest.fixture
def uploads(monkeypatch):
    return record_grpc_calls(monkeypatch, "Execute")


@pytest.fixture
def behind(uploads):
    with ExitStack() as stack:

        def start(config, count=3, shared_memory=False):
            replicas = [stack.enter_context(Replica()) for _ in range(count)]
            balancer = stack.enter_context(balancing(config, [x.address for x in replicas]))
            device = stack.enter_context(
                nndriver.connect(balancer.address, 60, reconnect=60, shared_memory=shared_memory)
            )
            return device, balancer, replicas

        yield start


def assert_negates(run):
    for step in range(RUNS):
        np.testing.assert_array_equal(run([X + step])[0], -X - step)


def home_of(device, replicas):
    name = device._connection.session().name
    (home,) = (x for x in replicas if name in x.sessions._sessions)
    return home


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("algorithm", ["roundrobin", "leastconn"])
def test_stateless_calls_need_no_affinity(behind, uploads, algorithm, count):
    device, _, replicas = behind(plain(algorithm, count), count)
    for way in range(4):
        model = negation([0] if way % 2 else X.shape)
        assert device.get_supported_operations(model) == [True]
        prepared = device.prepare(model, half=way >= 2)
        ways = [
            prepared.execute,
            lambda x, prepared=prepared: prepared.execute_async(x).result(60),
            lambda x, prepared=prepared: prepared.execute_timed(x)[0],
            prepared.burst().execute,
        ]
        assert_negates(ways[way])
        assert_negates(prepared.execute)
        uploads.clear()
        assert_negates(prepared.execute)
        assert [each.HasField("upload") for each in uploads] == [False] * RUNS, (
            "every replica has the model by now"
        )
        prepared.release()
    assert sum(bool(each.backend.seen) for each in replicas) >= count - (algorithm == "leastconn")


def test_on_the_replicas_host_a_client_stays_with_one(behind, uploads):
    device, _, replicas = behind(plain("roundrobin"), shared_memory=True)
    assert_negates(device.prepare(negation(X.shape)).execute)
    assert (len(home_of(device, replicas).backend.seen), uploads) == (RUNS, [])


def test_a_large_model_reaches_each_replica_in_chunks(behind):
    device, _, replicas = behind(plain("roundrobin", 2), 2)
    b, table = Builder(), noise((2**19,))
    prepared = device.prepare(b.model(b.op("GATHER", b.constant(table), 0, b.input([1], I32))))
    assert [prepared.execute([np.int32([i])])[0][0] for i in range(RUNS)] == [*table[:RUNS]]
    assert all(each.backend.seen for each in replicas)


def test_a_stream_and_its_release_find_their_replica_in_a_round_robin(behind):
    device, _, replicas = behind(plain("roundrobin"))
    prepared = device.prepare(counter())
    stream = prepared.stream()
    for _ in range(2):
        assert [stream.execute([ONE])[0][0] for _ in range(RUNS)] == [*range(RUNS)]
        stream.reset()
    owners = home_of(device, replicas).sessions._owners
    assert len(owners) == 2
    prepared.release()
    assert len(owners) == 1
    stream.close()
    assert eventually(lambda: not owners)


def test_a_stream_that_never_finds_its_replica_names_the_header(behind):
    rules = "use-server r0 if { path_end OpenSession }\nuse-server r1 if TRUE"
    device, _, _ = behind(plain("roundrobin", 2, rules), 2)
    prepared = device.prepare(counter())
    with refused("route by the header nndriver-client", "DEVICE_UNAVAILABLE"):
        prepared.stream()
    assert prepared.execute([ONE])[0][0] == 0


def test_a_stream_can_be_reset_where_the_balancer_has_moved_its_client(behind):
    device, balancer, _ = behind(plain("first", 2, "use-server r0 if TRUE"), 2)
    stream = device.prepare(counter()).stream()
    assert stream.execute([ONE])[0][0] == 0
    balancer.start(plain("first", 2, "use-server r1 if TRUE"))
    balancer.processes[0].send_signal(signal.SIGUSR1)

    def has_moved():
        try:
            stream.execute([ONE])
        except nndriver.DriverError as error:
            return "nndriver-client" in error.message or "state is lost" in error.message

    assert eventually(has_moved)
    stream.reset()
    assert [stream.execute([ONE])[0][0] for _ in range(2)] == [0, 1]


def test_the_shipped_config_keeps_a_client_together_even_when_a_replica_returns(behind):
    device, _, replicas = behind(SHIPPED)
    prepared, first = device.prepare(counter()), home_of(device, replicas)
    stream = prepared.stream()
    first.vanish()
    stream.reset()
    assert stream.execute([ONE])[0][0] == 0
    first.start()

    def is_in_use():
        with nndriver.connect(str(device._connection.address)) as other:
            return home_of(other, replicas) is first

    assert eventually(is_in_use)
    assert [stream.execute([ONE])[0][0] for _ in range(RUNS)] == [*range(1, RUNS + 1)]
    assert not device._connection.session().is_spread


def test_the_shipped_config_sends_nobody_to_a_replica_that_is_not_ready(behind):
    _, balancer, replicas = behind(SHIPPED)
    for each in replicas[1:]:
        each.server._loop.call_soon_threadsafe(each.server._health.drain)

    def goes_to_the_first():
        with nndriver.connect(balancer.address) as device:
            return home_of(device, replicas) is replicas[0]

    assert eventually(lambda: all(goes_to_the_first() for _ in range(RUNS)))


@pytest.mark.parametrize(
    "fault",
    [
        *(f"http-request deny deny_status {status}" for status in (408, 500, 502, 503, 504)),
        "http-request reject",
        "http-response deny",
        "http-request return status 200 content-type application/grpc",
    ],
)
def test_a_fault_of_the_balancer_is_repeated(behind, fault):
    rules = f"http-request set-var(txn.fails) bool(true) if {{ rand(3) eq 0 }}\n{fault} if FAILS"
    config = plain("first", 1, rules.replace("FAILS", "{ var(txn.fails) -m found }"))
    device, _, _ = behind(config, 1)
    for _ in range(2):
        prepared = device.prepare(negation(X.shape))
        assert_negates(lambda x, prepared=prepared: prepared.execute_async(x).result(60))
        assert_negates(prepared.burst().execute)
        assert_negates(prepared.execute)


@pytest.mark.parametrize("ending", [signal.SIGUSR1, signal.SIGTERM, signal.SIGKILL])
def test_a_run_outlives_the_balancer(behind, ending):
    """SIGUSR1 is a reload's GOAWAY."""
    device, balancer, (replica,) = behind(plain("first", 1), 1)
    prepared = device.prepare(negation(X.shape))
    replica.hold_runs()
    with ThreadPoolExecutor() as threads:
        result = threads.submit(assert_negates, lambda x: prepared.execute_timed(x)[0])
        assert replica.backend.running.wait(60)
        balancer.processes[0].send_signal(ending)
        balancer.start(plain("first", 1))
        replica.backend.may_finish.set()
        result.result(60)


def test_connect_waits_for_a_replica_behind_a_balancer():
    with Replica() as replica, ThreadPoolExecutor() as threads:
        replica.vanish()
        with balancing(plain("first", 1), [replica.address]) as balancer:
            with refused("no service answered", "DEVICE_UNAVAILABLE"):
                nndriver.connect(balancer.address, 0.3)
            connecting = threads.submit(nndriver.connect, balancer.address, 60)
            replica.start()
            connecting.result(60).close()
