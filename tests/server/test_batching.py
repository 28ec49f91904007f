"""Requests that would wait for one another run as one, and nobody can tell."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import nndriver
from nndriver import ErrorStatus, limits
from nndriver.backend.context import Terms
from nndriver.backend.contract import DeviceType
from nndriver.engine.device import LocalDevice
from nndriver.server.batching import variants
from nndriver.server.batching.batcher import OVERLAP
from nndriver.server.batching.riders import Queue, Rider
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport import wire
from nndriver.transport.address import Address
from nndriver.v1 import driver_pb2 as pb
from tests.support.models import Builder, negation, noise
from tests.support.service import eventually

ROW = negation((1, 4))


def row(value):
    return np.full((1, 4), value, np.float32)


@contextmanager
def serving(device, max_batch=8):
    with Server(device, Address.parse("127.0.0.1:0"), Settings(max_batch=max_batch)) as server:
        yield server


def batcher_of(server, model):
    return server.library.open(pb.Upload(model=wire.encode_model(model))).batcher


def compile_batches(server, model, largest):
    batcher = batcher_of(server, model)
    for _ in range(variants.SIGHTINGS):
        batcher.variants.note_crowd(largest + 1)
    assert eventually(lambda: len(batcher.variants.models) == largest.bit_length())
    return batcher


@pytest.fixture
def server(backend):
    with serving(LocalDevice({"watched": backend})) as server:
        yield server
        backend.may_finish.set()


@contextmanager
def crowded(backend, prepared, inputs):
    """Runs are held: those that overlap, and a batch of one. What comes meanwhile must wait."""
    backend.may_finish.clear()
    held, before = [], len(backend.seen)
    for _ in range(OVERLAP + 1):
        held.append(prepared.execute_async(inputs))
        assert eventually(lambda: len(backend.seen) == before + len(held))
    yield
    backend.may_finish.set()
    assert all(each.result() for each in held)


def all_wait(batcher, count):
    return eventually(lambda: len(batcher.present) == OVERLAP + 1 + count)


def test_waiting_requests_run_as_one_and_a_lone_one_at_once(server, far, backend):
    prepared = far.prepare(ROW)
    batcher = compile_batches(server, ROW, 8)
    assert prepared.execute([row(1)])[0].tolist() == row(-1).tolist()
    assert [len(inputs[0]) for inputs in backend.seen] == [1]
    with crowded(backend, prepared, [row(0)]):
        calls = [prepared.execute_async([row(value)]) for value in range(8)]
        assert all_wait(batcher, 8)
    assert [each.result()[0].tolist() for each in calls] == [row(-x).tolist() for x in range(8)]
    assert sorted(backend.seen[-1][0][:, 0]) == [*range(8)]


def test_only_the_row_at_fault_fails(server, far, backend):
    builder = Builder(extended=True)
    whole = [builder.input([1, 2], "TENSOR_INT32") for _ in "ab"]
    model = builder.model(builder.op("FLOOR_DIV", *whole))
    prepared, batcher = far.prepare(model), compile_batches(server, model, 4)
    operands = [[np.int32([[12, 24]]), np.int32([[each, 1]])] for each in (1, 0, 3, 4)]
    with crowded(backend, prepared, operands[0]):
        calls = [*map(prepared.execute_async, operands)]
        assert all_wait(batcher, 4)
    assert "divided by zero" in calls.pop(1).exception().message
    assert [each.result()[0].tolist() for each in calls] == [[[12, 24]], [[4, 24]], [[3, 24]]]
    assert any(len(inputs[0]) == 4 for inputs in backend.seen)


def test_rows_that_depend_on_one_another_are_never_batched(server, far, backend):
    builder = Builder()
    model = builder.model(builder.op("SOFTMAX", builder.input([1, 4]), 1.0, 0))
    prepared, batcher = far.prepare(model), batcher_of(server, model)
    with crowded(backend, prepared, [row(0)]):
        calls = [prepared.execute_async([row(value)]) for value in range(40)]
        assert all_wait(batcher, 40)
        assert eventually(lambda: "nndriver-batches" not in [x.name for x in threading.enumerate()])
    assert all(each.result()[0].tolist() == row(1).tolist() for each in calls)
    assert batcher.variants.largest == 1


def test_a_waiting_request_heeds_its_deadline_and_the_queue_its_limit(server, far, backend):
    prepared = far.prepare(ROW)
    batcher = compile_batches(server, ROW, 2)
    with limits.applied(limits.Limits(queue_length=3)), crowded(backend, prepared, [row(0)]):
        calls = [prepared.execute_async([row(1)])]  # It has a row of the next batch.
        assert all_wait(batcher, 1) and eventually(lambda: not batcher.queue.length)
        late = prepared.execute_async([row(1)], timeout=0.2)
        assert late.exception().status is ErrorStatus.MISSED_DEADLINE_TRANSIENT
        calls += [prepared.execute_async([row(1)]) for _ in range(3)]
        assert all_wait(batcher, len(calls))
        assert "queue_length=3" in prepared.execute_async([row(1)]).exception().message
    assert all(each.result()[0].tolist() == row(-1).tolist() for each in calls)


def test_clients_take_turns_for_rows():
    queue, riders = Queue(), [Rider(Terms(client), [], list) for client in "aaaabc"]
    for each in riders:
        queue.add(each)
    taken = queue.take(4)
    assert [each.terms.client for each in taken] == [*"abca"]
    queue.give_back(taken[2:])
    assert (queue.take(2), queue.length) == (taken[2:], 2)


def test_a_cpu_batches_only_on_request(reference):
    with serving(reference, None) as server:
        assert batcher_of(server, ROW) is None
    with serving(reference, 1) as server:
        assert batcher_of(server, ROW) is None


@pytest.mark.parametrize("largest", [1, 4])
def test_a_crowd_of_clients_gets_what_each_would_get_alone(
    opencl, opencl_backend, monkeypatch, largest
):
    monkeypatch.setattr(opencl_backend, "device_type", DeviceType.GPU)
    builder = Builder()
    image = builder.input([1, 6, 5, 3])
    weights, bias = builder.constant(noise((4, 3, 3, 3))), builder.constant(noise((4,)))
    layer = builder.op("CONV_2D", image, weights, bias, 1, 1, 1, 1)
    model = builder.model(layer, builder.op("NEG", image))
    images = [noise((1, 6, 5, 3), seed=seed) for seed in range(64)]
    images[5][...] = np.nan  # It must not reach its neighbours.
    alone = opencl.prepare(model)
    expected = [alone.execute([each]) for each in images]

    def work(number):
        with ExitStack() as held:
            device = nndriver.connect(str(server.address), shared_memory=number % 4 > 0)
            prepared = held.enter_context(device).prepare(model)
            run = held.enter_context(prepared.burst()).execute if number % 2 else prepared.execute
            for step in range(300):
                chosen = (7 * number + step) % len(images)
                for output, wanted in zip(run([images[chosen]]), expected[chosen], strict=True):
                    np.testing.assert_allclose(output, wanted, 1e-5, 1e-5)

    with serving(opencl, largest) as server, nndriver.connect(str(server.address)) as keeper:
        with keeper.prepare(model), ThreadPoolExecutor(12) as threads:
            batcher, sizes = compile_batches(server, model, largest), set()
            answer = batcher._answer
            batcher._answer = lambda riders, rows: sizes.add(len(riders)) or answer(riders, rows)
            list(threads.map(work, range(12)))
        assert min(largest, 2) <= max(sizes) <= largest
        assert eventually(lambda: not batcher.present and not batcher.queue.regulars)
        assert eventually(lambda: not len(server.library))
