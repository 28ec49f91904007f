"""One thread steps many streams with one call, in process and over a service."""

import threading
from contextlib import ExitStack

import numpy as np
import pytest

import nndriver
from nndriver.backend import residency
from nndriver.engine import scheduler
from nndriver.engine.device import LocalDevice
from nndriver.engine.state import STEPS_BEFORE_BATCHING
from nndriver.server.calls.execution import ClientModel
from nndriver.server.calls.service import DriverService
from nndriver.server.frontends.shared_memory.slot import ServedSlot
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address
from tests.engine.test_step_batches import Crowd
from tests.support.decoders import CACHE, WORDS, decoder, token_at
from tests.support.models import assert_agree, negation, refused
from tests.support.replica import ONE, Replica, counter


@pytest.fixture(autouse=True)
def caches_are_large(monkeypatch):
    monkeypatch.setattr(residency, "DEVICE_VARIABLE_BYTES", 64)


def test_each_step_has_its_own_outputs_or_error(anywhere):
    prepared = anywhere.prepare(counter())
    ahead, behind, wrong, mistyped, closed = (prepared.stream() for _ in range(5))
    ahead.execute([ONE])
    closed.close()
    steps = {wrong: [ONE[:1]], ahead: [ONE], closed: [ONE], mistyped: [[1, 1]], behind: [ONE]}
    results = prepared.execute_steps(steps)
    assert [*results] == [*steps]
    assert [results[each][0][0] for each in (ahead, behind)] == [1, 0]
    for stream, cause in ((wrong, "shape"), (mistyped, "float32"), (closed, "closed")):
        assert cause in results[stream].message
    assert wrong.execute([ONE])[0][0] == 0
    assert prepared.execute_steps({}) == {}


def test_more_streams_than_slots(anywhere):
    prepared = anywhere.prepare(counter())
    steps = {prepared.stream(): [ONE * number] for number in range(40)}
    for count in range(3):
        results = prepared.execute_steps(steps).values()
        assert [outputs[0][0] for outputs in results] == [(count + 1) * x - 1 for x in range(40)]


def test_a_model_needs_no_variables(anywhere):
    prepared = anywhere.prepare(negation([2]))
    results = prepared.execute_steps({prepared.stream(): [ONE * x] for x in range(3)})
    assert [outputs[0][0] for outputs in results.values()] == [0, -1, -2]


def test_only_the_models_own_streams_are_taken(anywhere):
    prepared, other = anywhere.prepare(counter()), anywhere.prepare(counter())
    own = prepared.stream()
    for steps in ({own: [ONE], other.stream(): [ONE]}, {own: [ONE], "a": [ONE]}, [own]):
        with refused("streams of this prepared model"):
            prepared.execute_steps(steps)
    assert own.execute([ONE])[0][0] == 0


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_service_that_goes_fails_every_step(shared_memory):
    with Replica() as replica:
        device = nndriver.connect(str(replica.address), shared_memory=shared_memory, reconnect=0)
        prepared = device.prepare(counter())
        prepared.execute_steps(steps := {prepared.stream(): [ONE] for _ in range(3)})
        replica.vanish()
        assert all("state is lost" in x.message for x in prepared.execute_steps(steps).values())


def check_round(prepared, twins, random):
    steps = {each: token_at(random.integers(WORDS), random.integers(CACHE)) for each in twins}
    for stream, outputs in prepared.execute_steps(steps).items():
        assert_agree(outputs, twins[stream].execute(steps[stream]))


@pytest.fixture
def crowd(opencl_backend, reference):
    crowd = Crowd({"opencl": opencl_backend}, reference, decoder(), feedback=True)
    crowd.together(crowd.join(4))
    crowd.settle()
    return crowd


@pytest.mark.parametrize("count", [3, 4])
def test_only_a_caller_that_has_every_row_runs_the_batch_itself(crowd, count):
    runs, caller = [], threading.current_thread()

    def observe(request, _):
        runs.extend([(request.batch_size, threading.current_thread() is caller)])

    crowd.device.scheduler.observer = observe
    check_round(crowd.prepared, dict([*crowd.twins.items()][:count]), crowd.random)
    crowd.settle()
    assert max(runs) == (count, count == 4)


def test_on_the_callers_thread_too_only_the_step_at_fault_fails(crowd):
    *good, bad = crowd.twins
    steps = {each: crowd.inputs() for each in good} | {bad: token_at(WORDS, 0)}
    results = crowd.prepared.execute_steps(steps)
    assert "out of range" in results[bad].message
    for stream in good:
        assert_agree(results[stream], crowd.twins[stream].execute(steps[stream]))
    check_round(crowd.prepared, crowd.twins, crowd.random)


def test_an_interrupt_frees_every_turn(crowd, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scheduler, "run_steps", interrupted)
        crowd.prepared.execute_steps({each: crowd.inputs() for each in crowd.twins})
    assert crowd.together([*crowd.twins]) == [4]


def write_rows(backend, written):
    """Makes its workloads write every output to the places that they are given."""
    compile_graph = backend.compile

    def compile_writing(graph):
        workload = compile_graph(graph)
        bind = workload.bind

        def bind_writing(inputs, targets):
            run = bind(inputs, targets)

            def run_writing(arrays, places=None):
                outputs = run(arrays)
                for position, rows in (places or {}).items():
                    for place, row in zip(rows, outputs[position], strict=True):
                        if place is not None:
                            place[...] = row
                            written.append(place)
                    outputs[position] = rows
                return outputs

            return run_writing

        workload.bind, workload.writes_rows = bind_writing, True
        return workload

    return compile_writing


def test_steady_steps_parse_nothing_and_go_straight_to_the_pools(
    opencl_backend, reference, monkeypatch
):
    written, bound, bind = [], [], DriverService.bind
    monkeypatch.setattr(opencl_backend, "compile", write_rows(opencl_backend, written))
    monkeypatch.setattr(DriverService, "bind", lambda self, x: bound.append(x) or bind(self, x))
    with ExitStack() as stack:
        device = LocalDevice({"opencl": opencl_backend}, concurrent_runs=1)
        server = Server(device, Address.parse("127.0.0.1:0"), Settings(max_batch=4))
        near = stack.enter_context(nndriver.connect(str(stack.enter_context(server).address)))
        prepared, judge = (x.prepare(decoder(), feedback=True) for x in (near, reference))
        owner = server.service.sessions.find(prepared.model.binding.name, ClientModel)
        owner.model.steps.compile(4)
        twins, random = {prepared.stream(): judge.stream() for _ in "abc"}, np.random.default_rng(0)
        with monkeypatch.context() as patch:
            patch.setattr(ServedSlot, "poll", all_at_once(server, len(twins)))
            for _ in range(STEPS_BEFORE_BATCHING + 3):
                del written[:], bound[:]
                check_round(prepared, twins, random)
    assert (len(written), bound) == (len(twins), [])


def all_at_once(server, count):
    """A `poll` that holds requests back until so many can be queued together."""
    held, lock, poll = [], threading.Lock(), ServedSlot.poll

    def holding(slot):
        if request := poll(slot):
            with lock:
                held.append(request)
                if len(held) == count:
                    requests, held[:] = held[:], []
                    queue_together(server.service.scheduler, requests)

    return holding


def queue_together(scheduler, requests):
    admitted = [*filter(scheduler._admit, requests)]
    with scheduler._lock:
        for request in admitted:
            scheduler._enqueue(request)
        scheduler._wake_worker()
