"""Asynchronous runs, and the order in which waiting ones go."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import Empty, SimpleQueue

import numpy as np
import pytest

import nndriver
from nndriver import Priority, limits
from nndriver.backend import context
from nndriver.engine import scheduler
from nndriver.server.frontends.grpc_server import MOST_CALLS_OF_A_CONNECTION
from tests.support.models import negation, noise, refused
from tests.support.nets import BOOL, FLOAT, built
from tests.support.service import eventually


def marked(number):
    return [np.full(4, number, np.float32)]


@pytest.fixture
def queue_up(local, backend):
    """Starts a run and waits until it is in flight, which the first one stays, or in the queue."""
    started = []

    def start(prepared, number, **options):
        backend.may_finish.clear()
        backend.running.clear()
        waiting = local.scheduler.waiting
        started.append(prepared.execute_async(marked(number), **options))
        if len(started) == 1:
            assert backend.running.wait(60)
        else:
            assert eventually(lambda: local.scheduler.waiting > waiting or started[-1].done())
        return started[-1]

    return start


def order(backend, futures):
    backend.may_finish.set()
    assert not wait(futures, 60).not_done
    return [int(inputs[0][0]) for inputs in backend.seen]


@pytest.mark.parametrize("size", [4, 100_000])
def test_many_runs_at_once(anywhere, size):
    prepared, inputs = (
        anywhere.prepare(negation([size])),
        [noise((size,), seed=i) for i in range(40)],
    )
    futures = [prepared.execute_async([x]) for x in inputs]
    for x, future in zip(inputs, futures, strict=True):
        np.testing.assert_array_equal(future.result(60)[0], -x)


@pytest.mark.parametrize("wrong", [[], [np.zeros(3, np.float32)], [np.zeros(4)]])
def test_a_bad_request_fails_its_future(anywhere, wrong):
    future = anywhere.prepare(negation()).execute_async(wrong)
    with refused("input"):
        future.result(60)


def test_a_higher_priority_goes_first(anywhere, backend, queue_up):
    low, medium, high = (anywhere.prepare(negation(), priority=each) for each in Priority)
    futures = [queue_up(model, n) for n, model in enumerate([low, low, medium, high, medium, high])]
    assert order(backend, futures) == [0, 3, 5, 2, 4, 1]


def test_priority_cannot_starve_another_client(near, far, backend, queue_up):
    greedy = near.prepare(negation(), priority=Priority.HIGH)
    modest = far.prepare(negation(), priority=Priority.LOW)
    futures = [queue_up(model, n) for n, model in enumerate([*[greedy] * 4, modest])]
    assert order(backend, futures) == [0, 1, 4, 2, 3]


def test_a_cancelled_or_late_run_frees_its_place(anywhere, local, backend, queue_up):
    prepared = anywhere.prepare(negation())
    first, cancelled = queue_up(prepared, 0), queue_up(prepared, 1)
    assert cancelled.cancel()
    assert eventually(lambda: not local.scheduler.waiting)
    last = queue_up(prepared, 2)
    late = queue_up(prepared, 3, timeout=0.05)
    with refused("deadline", "MISSED_DEADLINE_TRANSIENT"):
        late.result(60)
    assert local.scheduler.waiting == 1
    assert order(backend, [first, cancelled, last]) == [0, 2]
    assert eventually(lambda: not local.scheduler.running)


def endless_loop():
    def build(n):
        def always(inner):
            x = inner.input((1,))
            return inner.op("EQUAL", x, x, to=BOOL)

        condition = n.subgraph(always)
        body = n.subgraph(lambda inner: inner.op("NEG", inner.input((1,))))
        options = {"condSubgraphIndex": condition, "bodySubgraphIndex": body}
        return n.op("WHILE", n.input((1,)), to=FLOAT, table="While", **options)

    content, inputs = built(build)
    return nndriver.Model.from_tflite(content), inputs


def test_a_loop_heeds_both_timeouts(anywhere):
    model, inputs = endless_loop()
    prepared = anywhere.prepare(model)
    with refused("did not end in 0.001 s", "MISSED_DEADLINE_TRANSIENT"):
        prepared.execute_async(inputs, loop_timeout=0.001).result(60)
    with refused("deadline has passed", "MISSED_DEADLINE_TRANSIENT"):
        prepared.execute_async(inputs, timeout=0.05).result(60)
    for options in ({"timeout": -1}, {"timeout": np.nan}, {"loop_timeout": 15.1}):
        with refused("timeout must be"):
            prepared.execute_async(inputs, **options)


def test_a_loop_ends_by_itself_at_the_limit_on_a_run(remote):
    model, inputs = endless_loop()
    prepared = remote.prepare(model)
    with (
        limits.applied(limits.Limits(run_seconds=0.05)),
        refused("run_seconds=0.05", "MISSED_DEADLINE_PERSISTENT"),
    ):
        prepared.execute(inputs)


def test_a_flood_of_calls_takes_no_threads_and_not_every_turn(near, far, local, backend):
    greedy, modest = far.prepare(negation()), near.prepare(negation())
    backend.may_finish.clear()
    threads = threading.active_count()
    flood = [greedy.execute_async(marked(1)) for _ in range(2000)]
    taken = MOST_CALLS_OF_A_CONNECTION - 2  # Its session is one, and another is running.
    assert eventually(lambda: local.scheduler.waiting == taken)
    assert threading.active_count() < threads + 10
    last = modest.execute_async(marked(2))
    assert eventually(lambda: local.scheduler.waiting > taken)
    assert order(backend, [*flood, last]).index(2) == 2
    assert all(each.result()[0][0] == -1 for each in flood)


def test_a_run_that_compiles_holds_up_no_other(anywhere, backend):
    fixed, free = anywhere.prepare(negation()), anywhere.prepare(negation([0]))
    compile_now, is_compiling, may_compile = backend.compile, threading.Event(), threading.Event()

    def compile_later(graph):
        is_compiling.set()
        assert may_compile.wait(60)
        return compile_now(graph)

    backend.compile = compile_later
    compiling = free.execute_async([np.ones(7, np.float32)])
    assert is_compiling.wait(60)
    assert fixed.execute_async(marked(3)).result(20)[0][0] == -3
    may_compile.set()
    assert compiling.result(60)[0].tolist() == [-1] * 7


def test_a_blocking_call_waits_in_the_same_queue(anywhere, local, backend, queue_up):
    low, high = (anywhere.prepare(negation(), priority=x) for x in (Priority.LOW, Priority.HIGH))
    futures = [queue_up(low, 0), queue_up(low, 1)]
    with ThreadPoolExecutor() as threads:
        futures.append(threads.submit(high.execute, marked(2)))
        assert eventually(lambda: local.scheduler.waiting == 2)
        assert order(backend, futures) == [0, 2, 1]


def test_a_callback_may_run_the_model_again(anywhere):
    prepared, again = anywhere.prepare(negation()), Future()
    first = prepared.execute_async(marked(1))
    first.add_done_callback(lambda done: again.set_result(prepared.execute(done.result())))
    assert again.result(60)[0][0] == 1


def test_cancelling_stops_a_loop(anywhere, local, backend, monkeypatch):
    monkeypatch.setattr(context, "EXTENDED_LOOP_SECONDS", 600)
    model, inputs = endless_loop()
    future = anywhere.prepare(model).execute_async(inputs)
    assert backend.running.wait(60)
    assert future.cancel()
    assert eventually(lambda: not local.scheduler.running)


def test_the_asyncio_client(server, local, backend):
    async def use():
        async with await nndriver.connect_async(str(server.address)) as device:
            assert await device.get_supported_operations(negation()) == [True]
            async with await device.prepare(negation()) as prepared:
                results = await asyncio.gather(*(prepared.execute(marked(n)) for n in range(20)))
                assert [outputs[0][0] for outputs in results] == [-n for n in range(20)]
                backend.may_finish.clear()
                tasks = [asyncio.create_task(prepared.execute(marked(0))) for _ in range(2)]
                assert await asyncio.to_thread(eventually, lambda: local.scheduler.waiting)
                for task in tasks:
                    task.cancel()
                assert await asyncio.to_thread(eventually, lambda: not local.scheduler.waiting)

    asyncio.run(use())


def test_a_thread_that_is_woken_as_it_times_out_does_not_stall_the_queue(local, monkeypatch):
    prepared, late = local.prepare(negation()), []

    class WokenTooLate(SimpleQueue):
        def get(self, block=True, timeout=None):
            try:
                return super().get(block, timeout)
            except Empty:
                if not late:
                    late.append(prepared.execute_async(marked(2)))
                raise

    monkeypatch.setattr(scheduler, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(scheduler, "_Worker", WokenTooLate)
    prepared.execute_async(marked(1)).result(20)
    assert eventually(lambda: late and late[0].done() and not local.scheduler._workers)
    assert prepared.execute_async(marked(3)).result(20)[0][0] == -3


def test_a_callback_that_raises_holds_up_no_other_run(local, caplog):
    local.scheduler.observer = lambda *_: 1 / 0
    prepared = local.prepare(negation())
    for number in range(8):  # More than may be in flight.
        assert prepared.execute_async(marked(number)).result(60)[0][0] == -number
    assert eventually(lambda: "callback failed" in caplog.text)
