"""Bursts: in process, through shared memory, and as a stream."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nndriver
from nndriver.transport import slot
from tests.support.models import I32, Builder, negation, noise, refused
from tests.support.service import eventually, record_grpc_calls, running_service

X = np.float32([1, 2, 3, 4])


def test_the_transport_is_chosen_by_itself(near, far, monkeypatch):
    streams, calls = (record_grpc_calls(monkeypatch, x) for x in ("ExecuteBurst", "Execute"))
    for device, expected in ((near, 0), (far, 1)):
        with device.prepare(negation()).burst() as burst:
            assert [burst.execute([X])[0][0] for _ in range(3)] == [-1] * 3
        assert (len(streams), calls) == (expected, [])


def test_results_follow_values_and_shapes(anywhere):
    sizes = [4, 4, 4, 7, 4, 100_000, 100_000, 100_000, 1, 1]
    inputs = [noise((size,), seed=seed) for seed, size in enumerate(sizes)]
    with anywhere.prepare(negation([0])).burst() as burst:
        outputs = [burst.execute([x])[0] for x in inputs]
    for x, output in zip(inputs, outputs, strict=True):
        np.testing.assert_array_equal(output, -x)
    with refused("closed"):
        burst.execute([X[:1]])


def test_an_output_whose_shape_follows_the_values(anywhere):
    b = Builder()
    model = b.model(b.op("TILE", b.input([4]), b.input([1], I32)))
    with anywhere.prepare(model).burst() as burst:
        for count in (2, 2, 3, 3, 50_000, 50_000, 50_000, 2, -1, -1, 2, 2):
            if count < 0:
                with refused("TILE"):
                    burst.execute([X, np.int32([count])])
            else:
                (output,) = burst.execute([X, np.int32([count])])
                np.testing.assert_array_equal(output, np.tile(X, count))


@pytest.mark.parametrize("wrong", [[X[:3]], [X.astype(np.float64)], [None], [], X])
def test_a_burst_outlives_a_bad_request(anywhere, wrong):
    with anywhere.prepare(negation()).burst() as burst:
        for _ in range(2):
            np.testing.assert_array_equal(burst.execute([X])[0], -X)
            np.testing.assert_array_equal(burst.execute([X[::-1]])[0], -X[::-1])
            for _ in range(2):
                with refused("input|omitted"):
                    burst.execute(wrong)


def test_a_steady_burst_moves_no_messages(near, monkeypatch):
    with near.prepare(negation()).burst() as burst:
        burst.execute([X])
        moved, post = [], slot.SlotEnd.post
        monkeypatch.setattr(
            slot.SlotEnd, "post", lambda *given: moved.append(given[1]) or post(*given)
        )
        for step in range(4):
            np.testing.assert_array_equal(burst.execute([X + step])[0], -X - step)
        assert moved == [b""] * 8


def test_threads_share_a_burst(anywhere):
    with anywhere.prepare(negation()).burst() as burst, ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda step: burst.execute([X + step])[0], range(200)))
    np.testing.assert_array_equal(outputs, [-X - step for step in range(200)])


def test_a_dropped_burst_frees_its_model(remote, backend):
    burst = remote.prepare(negation()).burst()
    burst.execute([X])
    del burst
    gc.collect()
    assert eventually(lambda: not backend.alive)


def test_a_released_model_ends_its_bursts(anywhere):
    prepared = anywhere.prepare(negation())
    burst = prepared.burst()
    burst.execute([X])
    prepared.release()
    with refused("released"):
        burst.execute([X])


def test_a_stop_answers_the_run_in_flight_and_ends_idle_bursts(server, remote, backend):
    prepared = remote.prepare(negation())
    idle, busy = prepared.burst(), prepared.burst()
    idle.execute([X])
    backend.running.clear()
    backend.may_finish.clear()
    with ThreadPoolExecutor() as threads:
        result = threads.submit(busy.execute, [X])
        assert backend.running.wait(60)
        stopping = threads.submit(server.stop)
        assert eventually(lambda: threads.submit(remote.get_capabilities).exception())
        backend.may_finish.set()
        np.testing.assert_array_equal(result.result()[0], -X)
        stopping.result(20)
    for burst in (idle, busy):
        with refused(".", "DEVICE_UNAVAILABLE"):
            burst.execute([X])


def test_between_processes_no_wake_up_is_lost_and_death_is_noticed():
    """Pauses around the length of a spin make both sides fall asleep at awkward moments."""
    pauses = np.random.default_rng(0).uniform(0, 2 * slot.SPIN_SECONDS, 1500)
    with running_service("--compute", "reference") as (address, process):
        burst = nndriver.connect(address, timeout=60, reconnect=0).prepare(negation([4096])).burst()
        for step, pause in enumerate(pauses):
            if step % 3 == 0:
                time.sleep(pause)
            (output,) = burst.execute([np.full(4096, step, np.float32)])
            assert (output == -step).all()
        process.kill()
        process.wait()
        with refused(address, "DEVICE_UNAVAILABLE"):
            burst.execute([np.zeros(4096, np.float32)])


def test_whatever_is_dropped_inside_grpc_is_still_freed(remote, backend):
    """The collector can run on any line, also while gRPC holds its channel's lock."""
    burst = remote.prepare(negation([100_000])).burst()
    burst.execute([noise((100_000,))])
    with remote._connection.grpc._opened[0]._call_state.lock:
        del burst
        gc.collect()
    assert eventually(lambda: not backend.alive)
