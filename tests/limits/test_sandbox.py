"""What the validator cannot vouch for runs in a process of its own."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import nndriver
from nndriver import budget, limits
from nndriver_litert import sandbox
from tests.fuzz import seeds
from tests.support.graphs import from_net
from tests.support.models import noise, refused
from tests.support.nets import INT32
from tests.support.service import eventually


@pytest.fixture
def device():
    return nndriver.open("litert,reference")


@pytest.fixture
def sandboxes():
    """Those that have begun since the test did."""

    def running():
        forker = sandbox._forker._orders and psutil.Process(sandbox._forker._process.pid)
        return set(forker.children() if forker else ())

    before = running()
    return lambda: running() - before


def counting():
    """Nobody can vouch for the whole file, as its input decides a size."""
    return from_net(lambda n: n.op("RANGE", 0, n.input((), INT32), 1))


@pytest.mark.parametrize("name", ["digits", "free batch", "sparse", "box selection"])
def test_an_ordinary_file_needs_none(device, monkeypatch, name):
    monkeypatch.setattr(sandbox, "_Process", None)
    content, inputs = seeds.with_stated_shapes(name)
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    assert prepared.execute(inputs) and prepared._model.executable._runs_whole == (
        name != "box selection"
    )


def test_one_model_s_operators_share_one_which_ends_with_the_model(litert, sandboxes):
    content, inputs = seeds.tflite("opaque chain")
    prepared = litert.prepare(nndriver.Model.from_tflite(content))
    prepared.execute(inputs)
    assert eventually(lambda: len(sandboxes()) == 1)
    prepared.release()
    assert eventually(lambda: not sandboxes())


def test_a_crash_fails_one_run(device, sandboxes):
    prepared = device.prepare(counting())
    assert eventually(lambda: len(sandboxes()) == 1)
    sandboxes().pop().send_signal(signal.SIGSEGV)
    with refused("LiteRT crashes on it", "GENERAL_FAILURE"):
        prepared.execute([np.int32(3)])
    assert prepared.execute([np.int32(3)])[0].tolist() == [0, 1, 2]


def test_the_process_that_forks_them_is_replaced(device):
    device.prepare(counting())
    sandbox._forker._process.kill()
    sandbox._forker._process.wait()
    assert device.prepare(counting()).execute([np.int32(2)])[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("terms", "message"),
    [({"loop_timeout": 0.2}, "the loop did not end in 0.2 s"), ({"timeout": 0.2}, "deadline")],
)
def test_a_loop_in_a_file_that_only_runs_whole_is_ended(device, sandboxes, terms, message):
    prepared = device.prepare(from_net(seeds.whole_loop))
    assert len(prepared.placement) == 1
    with refused(message, "MISSED_DEADLINE_TRANSIENT"):
        prepared.execute_async([np.float32([np.inf])], **terms).result()
    assert eventually(lambda: not sandboxes())
    count, word = prepared.execute([np.float32([5])])
    assert (count.tolist(), word.tolist()) == ([5], [b"cat"])


def test_a_deadline_that_passes_while_it_loads_does_not_count_against_litert(device, monkeypatch):
    def slowly(*arguments):
        time.sleep(0.1)
        return load(*arguments)

    load = sandbox._Process.load
    prepared = device.prepare(from_net(lambda n: n.opaque_round(n.input((-1,)))))
    monkeypatch.setattr(sandbox._Process, "load", slowly)
    error = prepared.execute_async([np.float32([1, 2])], timeout=0.05).exception(60)
    assert error is None or error.status is nndriver.ErrorStatus.MISSED_DEADLINE_TRANSIENT
    assert prepared.placement == ["litert"]
    assert prepared.execute([np.float32([1, 2.7])])[0].tolist() == [1, 3]


@pytest.mark.usefixtures("no_garbage")
def test_litert_cannot_take_more_than_is_left(device):
    def build(n):
        return n.op("REDUCE_MAX", n.op("RANGE", 0, n.input((), INT32), 1), [0], table="Reducer")

    prepared = device.prepare(from_net(build))
    with limits.applied(limits.Limits(memory_bytes=budget.bytes_in_use() + 2**26)):
        assert prepared.execute([np.int32(2**20)])[0] == 2**20 - 1
        for size in (2**25, 2**29):
            with pytest.raises(nndriver.DriverError, match="the limit memory_bytes="):
                prepared.execute([np.int32(size)])
        assert prepared.execute([np.int32(5)])[0] == 4


def test_threads_get_their_own_results(device):
    prepared = device.prepare(counting())
    with ThreadPoolExecutor(8) as threads:
        sizes = threads.map(lambda size: prepared.execute([np.int32(size)])[0].size, range(200))
        assert [*sizes] == [*range(200)]


def test_large_and_strided_tensors(device):
    model = from_net(lambda n: n.opaque_round(n.input((2**20, 2))))
    x = np.float32(noise((2, 2**20), np.int8) + 0.25).T
    np.testing.assert_array_equal(device.prepare(model).execute([x])[0], x.round())


@pytest.mark.parametrize("word", [b"", b"cat", b"\xff\0"])
def test_a_scalar_string(device, word):
    def build(n):
        n.inputs.append(scalar := n.tensor((), (np.object_, 0, 0)))
        return n.op("RESHAPE", scalar, [1])

    assert device.prepare(from_net(build)).execute([word])[0].tolist() == [word]
