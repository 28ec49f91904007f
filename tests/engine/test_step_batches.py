"""The steps of concurrent streams run as one, and each stream sees only its own past."""

import gc
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue

import numpy as np
import pytest

import nndriver
from nndriver import budget, limits
from nndriver.backend import residency
from nndriver.backend.discovery import start_backends
from nndriver.backend.pool import Pool
from nndriver.engine import step_batches
from nndriver.engine.device import LocalDevice
from nndriver.engine.state import STEPS_BEFORE_BATCHING
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address
from tests.formats.tflite.stateful import add_to, handle, initialise
from tests.support.decoders import CACHE, WORDS, decoder, sign, summing, token_at
from tests.support.models import assert_agree, noise_for, refused
from tests.support.nets import built
from tests.support.service import eventually


@pytest.fixture(autouse=True)
def caches_are_large(monkeypatch):
    monkeypatch.setattr(residency, "DEVICE_VARIABLE_BYTES", 64)


class Crowd:
    """Streams whose steps wait together, each beside a twin that runs alone on the reference."""

    def __init__(self, backends, reference, model, size=4, **options):
        # One run at a time, or a second thread could take a step before the first gathers them.
        self.device = LocalDevice(backends, concurrent_runs=1, max_batch=size)
        self.prepared = self.device.prepare(model, **options)
        self.judge = reference.prepare(model, **options)
        self.batches = self.prepared.request([]).model.steps
        self.batches.compile(size)
        self.random = np.random.default_rng(0)
        self.twins = {}

    def join(self, count):
        """Streams that have stepped alone for long enough."""
        streams = [self.prepared.stream() for _ in range(count)]
        for stream in streams:
            self.twins[stream] = self.judge.stream()
            for _ in range(STEPS_BEFORE_BATCHING):
                self.alone(stream)
        return streams

    def inputs(self):
        if len(self.prepared.inputs) == 2:
            return token_at(self.random.integers(WORDS), self.random.integers(CACHE))
        return noise_for(self.prepared, self.random.integers(1000))

    def alone(self, stream):
        inputs = self.inputs()
        assert_agree(stream.execute(inputs), self.twins[stream].execute(inputs))

    def settle(self):
        assert eventually(lambda: self.device.scheduler.is_idle)

    def submit(self, steps, **fields):
        scheduler, done, requests = self.device.scheduler, SimpleQueue(), []
        assert eventually(lambda: not scheduler.running)
        turns = scheduler._turns
        limit, turns.limit, turns.sequences["held"] = turns.limit, 0, None
        for stream, inputs in steps.items():
            requests.append(request := self.prepared.request(inputs))
            request.state = request.sequence = stream.open_state()
            request.done = done.put
            scheduler.submit(request)
        for name, value in fields.items():
            setattr(requests[-1], name, value)
        with scheduler._lock:
            turns.limit = limit
            del turns.sequences["held"]
            scheduler._wake_worker()
        for _ in requests:
            done.get(timeout=60)
        return requests

    def together(self, streams):
        """Checks one step of each, and gives the sizes of the runs."""
        steps = {stream: self.inputs() for stream in streams}
        requests = self.submit(steps)
        for request, (stream, inputs) in zip(requests, steps.items(), strict=True):
            assert_agree(request.result(), self.twins[stream].execute(inputs))
        return sorted(each.batch_size for each in requests if each.batch_size)


@pytest.fixture(params=["reference", "opencl"])
def backends(request):
    if request.param == "opencl":
        return {"opencl": request.getfixturevalue("opencl_backend")}
    return start_backends("reference")


@pytest.fixture
def crowd(reference):
    return Crowd(start_backends("reference"), reference, decoder(), feedback=True)


def test_streams_come_go_and_sit_out(backends, reference):
    crowd = Crowd(backends, reference, decoder(), feedback=True)
    a, b, c, d = streams = crowd.join(4)
    assert crowd.together([a, b, c]) == [3]
    for some in (streams, [b, d], [c], streams):
        assert crowd.together(some) == [len(some)]

    prefill, inputs = decoder("prefill_2"), [np.int32([[1, 2]]), np.int32([3, 4])]
    crowd.device.prepare(prefill, feedback=True).stream(sharing=a).execute(inputs)
    reference.prepare(prefill, feedback=True).stream(sharing=crowd.twins[a]).execute(inputs)
    b.reset()
    crowd.twins[b].reset()
    c.close()
    assert crowd.together([a, b, d]) == [1, 1, 1]
    sizes = [crowd.together([a, b, d]) for _ in range(2 * STEPS_BEFORE_BATCHING)]
    assert sizes[-1] == [3]
    assert crowd.together([a, b, d, *crowd.join(1)]) == [4]


@pytest.mark.parametrize("name", ["summing", "resource"])
def test_any_kind_of_variable_stays_while_its_stream_is_idle(backends, reference, name):
    if name == "summing":
        crowd = Crowd(backends, reference, summing(), feedback=True)
    else:
        crowd = Crowd(backends, reference, nndriver.Model.from_tflite(built(resource)[0]))
    streams = crowd.join(4)
    for some in (streams, streams[:2], streams[1:], streams):
        assert crowd.together(some) == [len(some)]


def resource(n):
    """Its variable has an initializer, and a first axis that is not 1."""
    initialise(n)
    total = add_to(n, handle(n), n.op("RESHAPE", n.input((1, 2)), [2]))
    return n.op("RESHAPE", total, [1, 2])


def test_steady_batches_copy_no_cache(opencl_backend, reference, monkeypatch):
    crowd = Crowd({"opencl": opencl_backend}, reference, decoder(), feedback=True)
    crowd.together(streams := crowd.join(4))
    tensor = type(opencl_backend.device_tensor(np.dtype(np.float32), (1,)))
    with monkeypatch.context() as patch:
        for name in ("read", "write", "read_part", "write_part"):
            patch.setattr(tensor, name, None)
        for _ in range(3):
            assert crowd.together(streams) == [4]

    with monkeypatch.context() as patch:
        patch.setattr(Pool, "use", lambda *_: 1 / 0)
        requests = crowd.submit({each: crowd.inputs() for each in streams[:3]})
    assert all("the stream has ended" in each.error.message for each in requests)
    with refused("the stream has ended", "GENERAL_FAILURE"):
        streams[3].execute(crowd.inputs())
    streams[3].reset()
    crowd.twins[streams[3]].reset()
    crowd.alone(streams[3])


def test_only_the_step_at_fault_fails_and_changes_nothing(backends, reference):
    crowd = Crowd(backends, reference, decoder(), feedback=True)
    crowd.together(streams := crowd.join(4))
    steps = {each: crowd.inputs() for each in streams[1:]} | {streams[0]: token_at(WORDS, 0)}
    *good, bad = crowd.submit(steps)
    assert "out of range" in bad.error.message
    for request, stream in zip(good, streams[1:], strict=True):
        assert_agree(request.result(), crowd.twins[stream].execute(steps[stream]))
    crowd.together(streams)


def test_a_step_past_its_deadline_is_left_out(crowd):
    crowd.together(streams := crowd.join(4))
    steps = {each: crowd.inputs() for each in streams[:2]}
    good, late = crowd.submit(steps, deadline=0.0)
    assert late.error.status.name == "MISSED_DEADLINE_TRANSIENT"
    assert_agree(good.result(), crowd.twins[streams[0]].execute(steps[streams[0]]))
    assert crowd.together(streams) == [4]


def test_a_batch_waits_for_the_streams_that_it_has_just_answered(crowd):
    crowd.together(streams := crowd.join(4))
    crowd.settle()
    sizes, crowd.batches.wait_seconds = [], 600
    crowd.device.scheduler.observer = lambda request, _: sizes.append(request.batch_size)
    steps = {each: crowd.inputs() for each in streams}
    with ThreadPoolExecutor(4) as threads:
        results = {}
        for stream, inputs in steps.items():
            results[stream] = threads.submit(stream.execute, inputs)
            assert eventually(lambda: crowd.batches.running.locked() or sizes)
    for stream, result in results.items():
        assert_agree(result.result(), crowd.twins[stream].execute(steps[stream]))
    crowd.settle()
    assert sorted(sizes) == [0, 0, 0, 4]


def test_a_batch_stops_waiting_only_after_repeated_vain_waits(crowd):
    crowd.together(streams := crowd.join(4))
    crowd.together(streams[:3])
    assert len(crowd.batches.awaited) == 3
    crowd.together(streams[:2])
    assert not crowd.batches.awaited


def test_more_streams_than_rows_make_several_batches(crowd):
    streams = crowd.join(9)
    assert crowd.together(streams) == crowd.together(streams) == [1, 4, 4]


def test_streams_that_a_small_batch_leaves_out_are_regrouped(reference):
    crowd = Crowd(start_backends("reference"), reference, decoder(), 8, feedback=True)
    crowd.batches.compile(4)
    crowd.together(streams := crowd.join(4))
    streams += crowd.join(2)
    rounds = step_batches.MISFITS_BEFORE_REGROUPING + 2 * STEPS_BEFORE_BATCHING + 1
    sizes = [crowd.together(streams) for _ in range(rounds)]
    assert (sizes[0], sizes[-1]) == ([1, 1, 4], [6])


@pytest.mark.usefixtures("no_garbage")
def test_a_stream_that_is_left_alone_gets_its_variables_back(crowd):
    streams = crowd.join(4)
    before = budget.bytes_in_use()
    crowd.together(streams)
    assert budget.bytes_in_use() > before
    for _ in range(step_batches.MISFITS_BEFORE_REGROUPING):
        crowd.alone(streams[0])
    gc.collect()
    assert (len(crowd.batches.groups), budget.bytes_in_use()) == (0, before)
    for stream in streams:
        crowd.alone(stream)


@pytest.mark.usefixtures("no_garbage")
def test_without_memory_for_rows_streams_run_alone(crowd, monkeypatch):
    def no_room(*_):
        budget.check_room(limits.active.memory_bytes + 1, "rows")

    streams = crowd.join(4)
    monkeypatch.setattr(step_batches, "StateRows", no_room)
    assert crowd.together(streams) == [1] * 4


def test_a_model_whose_rows_mix_is_never_batched(reference):
    def mixing(n):
        state = n.binary("ADD", n.input((1, 3)), n.input((1, 3)))
        n.end_subgraph(outputs := [n.op("SUM", state, [0], table="Reducer", keepDims=True), state])
        sign(n, {"run": (0, ["x", "s"], ["y", "s"])})
        return outputs

    model = nndriver.Model.from_tflite(built(mixing)[0])
    crowd = Crowd(start_backends("reference"), reference, model, feedback=True)
    assert crowd.together(crowd.join(4)) == [1] * 4
    assert not crowd.batches.untried


def test_a_cpu_batches_only_when_asked(reference):
    assert reference.prepare(decoder(), feedback=True).request([]).model.steps is None
    with refused("max_batch must be 1 or more"):
        nndriver.open("reference", max_batch=0)


@pytest.mark.parametrize("way", ["local", "near", "far"])
def test_busy_streams_come_to_be_batched_by_themselves(reference, backend, way):
    """The backend is slow enough for steps to pile up."""
    device, sizes = LocalDevice({"watched": backend}, concurrent_runs=1, max_batch=8), Counter()
    compile_graph = backend.compile

    def slowed(graph):
        workload = compile_graph(graph)
        run = workload.run
        workload.run = lambda inputs: time.sleep(0.002) or run(inputs)
        return workload

    def decode(seed):
        stream, twin, random = prepared.stream(), judge.stream(), np.random.default_rng(seed)
        for _ in range(2000):
            inputs = token_at(random.integers(WORDS), random.integers(CACHE))
            assert_agree(stream.execute(inputs), twin.execute(inputs))
            if sum(count for size, count in [*sizes.items()] if size > 2) > 10:
                return
        pytest.fail(f"the steps ran as {sizes}")

    backend.compile, scheduler = slowed, device.scheduler
    with ExitStack() as stack:
        if way != "local":
            server = Server(device, Address.parse("127.0.0.1:0"), Settings(max_batch=8))
            address = str(stack.enter_context(server).address)
            device = stack.enter_context(nndriver.connect(address, shared_memory=way == "near"))
        scheduler.observer = lambda request, _: sizes.update([request.batch_size])
        prepared, judge = (x.prepare(decoder(), feedback=True) for x in (device, reference))
        with ThreadPoolExecutor(6) as threads:
            [*threads.map(decode, range(6))]
