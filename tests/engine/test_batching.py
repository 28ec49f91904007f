"""Requests that would wait for one another run as one, and nobody can tell."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

import numpy as np
import pytest

import nndriver
from nndriver import ErrorStatus, limits
from nndriver.backend.contract import DeviceType
from nndriver.engine import batch_sizes
from nndriver.engine.device import LocalDevice
from nndriver.engine.queue import RequestQueue
from nndriver.engine.request import Request
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address
from nndriver.transport.uploads import Upload
from tests.support.models import I32, Builder, negation, noise
from tests.support.service import eventually

ROW = negation((1, 4))


def row(value):
    return np.full((1, 4), value, np.float32)


@contextmanager
def serving(device, max_batch=8):
    with Server(device, Address.parse("127.0.0.1:0"), Settings(max_batch=max_batch)) as server:
        yield server


def batches_of(server, model):
    return server.on_loop(server.models.open(Upload.of(model))).batches


def compile_batches(server, model, largest):
    batches = batches_of(server, model)
    for _ in range(batch_sizes.DEMANDS_BEFORE_COMPILING):
        batches.note_demand(largest + 1)
    assert eventually(lambda: len(batches.executables) == largest.bit_length())
    return batches


@pytest.fixture
def server(backend):
    with serving(LocalDevice({"watched": backend})) as server:
        yield server
        backend.may_finish.set()


@contextmanager
def crowded(backend, prepared, inputs):
    """A run is held, and what comes meanwhile must wait."""
    backend.may_finish.clear()
    before, held = len(backend.seen), prepared.execute_async(inputs)
    assert eventually(lambda: len(backend.seen) == before + 1)
    yield
    backend.may_finish.set()
    assert held.result()


def all_wait(server, count):
    return eventually(lambda: server.service.scheduler.waiting == count)


def test_waiting_requests_run_as_one_and_a_lone_one_at_once(server, far, backend):
    prepared = far.prepare(ROW)
    compile_batches(server, ROW, 8)
    assert prepared.execute([row(1)])[0].tolist() == row(-1).tolist()
    assert [len(inputs[0]) for inputs in backend.seen] == [1]
    with crowded(backend, prepared, [row(0)]):
        calls = [prepared.execute_async([row(value)]) for value in range(8)]
        assert all_wait(server, 8)
    assert [each.result()[0].tolist() for each in calls] == [row(-x).tolist() for x in range(8)]
    assert sorted(backend.seen[-1][0][:, 0]) == [*range(8)]


@pytest.mark.parametrize(("least_ns", "runs"), [(10**5, 1), (10**7, 2)])
def test_only_slow_batches_overlap(server, far, backend, least_ns, runs):
    prepared, batches = far.prepare(ROW), compile_batches(server, ROW, 8)
    for nanoseconds in [least_ns, *[10**8] * batch_sizes.RUNS_BEFORE_OVERLAPPING]:
        batches.note_run(8, nanoseconds)
    with crowded(backend, prepared, [row(0)]):
        call = prepared.execute_async([row(1)])
        assert eventually(lambda: len(backend.seen) == runs) and all_wait(server, 2 - runs)
    assert call.result()[0].tolist() == row(-1).tolist()


def test_only_the_row_at_fault_fails(server, far, backend):
    builder = Builder(extended=True)
    whole = [builder.input([1, 2], "TENSOR_INT32") for _ in "ab"]
    model = builder.model(builder.op("FLOOR_DIV", *whole))
    prepared = far.prepare(model)
    compile_batches(server, model, 4)
    operands = [[np.int32([[12, 24]]), np.int32([[each, 1]])] for each in (1, 0, 3, 4)]
    with crowded(backend, prepared, operands[0]):
        calls = [*map(prepared.execute_async, operands)]
        assert all_wait(server, 4)
    assert "divided by zero" in calls.pop(1).exception().message
    assert [each.result()[0].tolist() for each in calls] == [[[12, 24]], [[4, 24]], [[3, 24]]]
    assert any(len(inputs[0]) == 4 for inputs in backend.seen)


def test_rows_that_depend_on_one_another_are_never_batched(server, far, backend):
    builder = Builder()
    model = builder.model(builder.op("SOFTMAX", builder.input([1, 4]), 1.0, 0))
    prepared, batches = far.prepare(model), batches_of(server, model)
    for _ in range(batch_sizes.DEMANDS_BEFORE_COMPILING):
        batches.note_demand(40)
    assert eventually(lambda: not batches.untried)
    calls = [prepared.execute_async([row(value)]) for value in range(40)]
    assert all(each.result()[0].tolist() == row(1).tolist() for each in calls)
    assert batches.largest == 1


def test_demand_has_batches_compiled_in_the_background(server, far, backend):
    prepared, batches = far.prepare(ROW), batches_of(server, ROW)
    backend.may_finish.clear()
    calls = [prepared.execute_async([row(value)]) for value in range(60)]
    assert all_wait(server, 60 - server.service.scheduler._limit)
    backend.may_finish.set()
    assert [each.result()[0][0, 0] for each in calls] == [-value for value in range(60)]
    assert eventually(lambda: batches.largest == 8)


def test_a_waiting_request_heeds_its_deadline_and_the_queue_its_limit(server, far, backend):
    prepared = far.prepare(ROW)
    compile_batches(server, ROW, 2)
    with limits.applied(limits.Limits(queue_length=3)), crowded(backend, prepared, [row(0)]):
        late = prepared.execute_async([row(1)], timeout=0.2)
        assert late.exception().status is ErrorStatus.MISSED_DEADLINE_TRANSIENT
        calls = [prepared.execute_async([row(1)]) for _ in range(3)]
        assert all_wait(server, len(calls))
        assert "queue_length=3" in prepared.execute_async([row(1)]).exception().message
    assert all(each.result()[0].tolist() == row(-1).tolist() for each in calls)


def test_clients_take_turns_for_rows():
    queue, requests = RequestQueue(), [Request(None, [], client=client) for client in "aaaabc"]
    for each in requests:
        queue.add(each)
    taken = queue.take(requests[0], 4)
    assert [each.client for each in taken] == [*"abca"]
    queue.put_back(taken[2:])
    assert (queue.take(requests[0], 2), len(queue.requests())) == (taken[2:], 2)


def test_a_cpu_batches_only_on_request(reference):
    with serving(reference, None) as server:
        assert batches_of(server, ROW) is None
    with serving(reference, 1) as server:
        assert batches_of(server, ROW) is None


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
            if largest > 1:
                compile_batches(server, model, largest)
            sizes = set()
            monkeypatch.setattr(opencl.scheduler, "observer", lambda x, _: sizes.add(x.batch_size))
            list(threads.map(work, range(12)))
        assert min(largest, 2) <= max(sizes) <= largest
        assert eventually(lambda: not opencl.scheduler.running)
        assert eventually(lambda: not len(server.models))


def submit_rows(server, model, inputs):
    """Gives the request, and a queue that receives it when it is done."""
    loaded, done = server.on_loop(server.models.open(Upload.of(model))), SimpleQueue()
    request = Request(loaded, inputs, done.put, client="one", rows=len(inputs[0]))
    server.service.scheduler.submit(request)
    return request, done


def test_the_rows_of_one_request_are_batched_and_joined_in_order(server):
    _held = server.on_loop(server.models.open(Upload.of(ROW)))
    compile_batches(server, ROW, 8)
    x = noise((11, 4))
    request, done = submit_rows(server, ROW, [x])
    np.testing.assert_array_equal(done.get(timeout=60).result()[0], -x, strict=True)
    assert 8 in [each.batch_size for each in request.parts] and done.empty()


def test_a_request_fails_with_any_of_its_rows(server):
    builder = Builder(extended=True)
    model = builder.model(builder.op("FLOOR_DIV", *(builder.input([1, 1], I32) for _ in "ab")))
    _, done = submit_rows(server, model, [np.int32([[4], [4], [4]]), np.int32([[2], [0], [1]])])
    assert done.get(timeout=60).error.status is ErrorStatus.INVALID_ARGUMENT


def test_rows_count_towards_the_queue_and_leave_it_with_their_request(server, far, backend):
    prepared = far.prepare(ROW)
    compile_batches(server, ROW, 8)
    with crowded(backend, prepared, [row(0)]), limits.applied(limits.Limits(queue_length=8)):
        request, done = submit_rows(server, ROW, [noise((5, 4))])
        assert all_wait(server, 5)
        assert "queue_length=8" in submit_rows(server, ROW, [noise((4, 4))])[0].error.message
        server.service.scheduler.cancel(request)
        assert done.get_nowait().error and all_wait(server, 0)
