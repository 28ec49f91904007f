"""Each limit through a service: what is just within it works, and what is just past it does not."""

from functools import partial

import numpy as np
import pytest

import nndriver
from nndriver import limits
from nndriver.client.device import Role
from nndriver.engine.device import LocalDevice
from nndriver.v1 import driver_pb2 as pb
from tests.formats.tflite import stateful
from tests.support import graphs
from tests.support.messages import encode_model
from tests.support.models import I32, Builder, negation, noise, refused
from tests.support.nets import INT32, built
from tests.support.service import Watched, eventually

X, YES = np.float32([1, 2, 3, 4]), np.array([True])
CHAINS = pytest.mark.parametrize("chain", [graphs.listed_chain, graphs.tflite_chain])
NESTS = pytest.mark.parametrize("nest", [graphs.listed_nest, graphs.tflite_nest])


def past(name, value, status="PERSISTENT"):
    return refused(f"is over the limit {name}={value}$", f"RESOURCE_EXHAUSTED_{status}")


def assert_refused_everywhere(device, model, name, value):
    for call in (device.get_supported_operations, device.prepare):
        with past(name, value):
            call(model)


def test_model_bytes(serve):
    content, _ = built(lambda n: n.op("NEG", n.input((4,))))
    within, beyond = map(nndriver.Model.from_tflite, (content, content + b"\0"))
    device = serve(model_bytes=len(content))()
    np.testing.assert_array_equal(device.prepare(within).execute([X])[0], -X)
    assert_refused_everywhere(device, beyond, "model_bytes", len(content))


def test_request_bytes(serve):
    prepared = serve(request_bytes=400)().prepare(negation([0]))
    assert prepared.execute([noise((100,))])[0].shape == (100,)
    with past("request_bytes", 400):
        prepared.execute([noise((101,))])


def test_a_declared_tensor(serve):
    within, beyond = negation([100]), negation([101])
    device = serve(tensor_bytes=400)()
    assert device.prepare(within).execute([noise((100,))])[0].shape == (100,)
    assert_refused_everywhere(device, beyond, "tensor_bytes", 400)


def test_a_tensor_in_a_request(serve):
    prepared = serve(tensor_bytes=400)().prepare(negation([0]))
    assert prepared.execute([noise((100,))])[0].shape == (100,)
    with past("tensor_bytes", 400):
        prepared.execute([noise((101,))])


def listed_tiling():
    b = Builder()
    tiled = b.op("TILE", b.input([4]), b.input([1], I32))
    return b.model(b.op("REDUCE_SUM", tiled, [0], True))


@pytest.mark.parametrize("compute", ["reference", "litert"])
def test_a_tensor_whose_shape_a_request_decides(serve, compute):
    prepared = serve(compute, tensor_bytes=400)().prepare(listed_tiling())
    assert prepared.execute([X, np.int32([25])])[0] == 250
    with past("tensor_bytes", 400):
        prepared.execute([X, np.int32([26])])


def test_a_tensor_inside_a_file_that_litert_runs_whole(serve):
    def build(n):
        square = n.binary("MUL", n.input((-1, 1)), n.input((1, -1)))
        return n.op("SUM", square, [0, 1], table="Reducer")

    model = graphs.from_net(build)
    prepared = serve("litert", tensor_bytes=40_000)().prepare(model)
    assert prepared.execute([np.ones((100, 1), "f"), np.ones((1, 100), "f")])[0] == 10_000
    with past("tensor_bytes", 40_000):
        prepared.execute([np.ones((100, 1), "f"), np.ones((1, 101), "f")])


def test_the_output_of_an_opaque_operator(serve):
    model = graphs.from_net(lambda n: n.op("RANGE", 0, n.input((), INT32), 1))
    prepared = serve("litert", tensor_bytes=4000)().prepare(model)
    assert prepared.execute([np.int32(1000)])[0].tolist() == [*range(1000)]
    with past("tensor_bytes", 4000):
        prepared.execute([np.int32(1001)])
    assert prepared.execute([np.int32(2)])[0].tolist() == [0, 1]


@CHAINS
@pytest.mark.parametrize(("name", "value"), [("operations", 10), ("operands", 11)])
def test_operations_and_operands(serve, chain, name, value):
    within, beyond = chain(10), chain(11)
    device = serve(**{name: value})()
    np.testing.assert_array_equal(device.prepare(within).execute([X])[0], X)
    assert_refused_everywhere(device, beyond, name, value)


@NESTS
@pytest.mark.parametrize(("name", "value"), [("nesting", 3), ("subgraphs", 15), ("operations", 15)])
def test_subgraphs_count_once_for_each_call(serve, nest, name, value):
    within, beyond = nest(3), nest(4)
    device = serve(**{name: value})()
    np.testing.assert_array_equal(device.prepare(within).execute([YES, X])[0], -X)
    assert_refused_everywhere(device, beyond, name, value)


@NESTS
def test_one_subgraph_too_many(serve, nest):
    model = nest(3)
    assert_refused_everywhere(serve(subgraphs=14)(), model, "subgraphs", 14)


@NESTS
def test_a_billion_calls_are_refused_by_the_defaults_without_being_made(reference, nest):
    with past("subgraphs", limits.active.subgraphs):
        reference.prepare(nest(30))


def test_unrolled_time_steps_are_operations(serve):
    def layer(steps):
        def build(n):
            n.inputs.append(x := n.tensor((stateful.BATCH, steps, stateful.DEPTH)))
            tensors = stateful.rnn_tensors(n)
            return n.op("UNIDIRECTIONAL_SEQUENCE_RNN", x, *tensors, table="SequenceRNN")

        return graphs.from_net(build)

    within, beyond, endless = layer(20), layer(21), layer(2**24)
    device = serve(operations=100)()  # Five for each step.
    assert device.prepare(within).execute([noise((2, 20, 5))])[0].shape == (2, 20, 4)
    for model in (beyond, endless):
        assert_refused_everywhere(device, model, "operations", 100)


def test_prepared_models(serve):
    connect = serve(prepared_models=3)
    device, other = connect(), connect()
    held = [device.prepare(negation([size])) for size in (1, 2, 3)]
    with past("prepared_models", 3, "TRANSIENT"):
        device.prepare(negation())
    other.prepare(negation())
    held[0].release()
    device.prepare(negation())


def test_handles(serve):
    device = serve(handles=3)()
    allocate = partial(device.allocate, [4], [Role(device.prepare(negation()), 0)], [])
    buffers = [allocate(), allocate()]
    with past("handles", 3, "TRANSIENT"):
        allocate()
    buffers[0].release()
    allocate()


def test_queue_length(serve):
    local = LocalDevice({"watched": (backend := Watched())}, concurrent_runs=1)
    connect = serve(local, queue_length=2)
    prepared, others = connect().prepare(negation()), connect().prepare(negation())
    backend.may_finish.clear()
    try:
        runs = [prepared.execute_async([X])]
        assert backend.running.wait(60)
        runs += [prepared.execute_async([X]), prepared.execute_async([X])]
        assert eventually(lambda: local.scheduler.waiting == 2)
        with past("queue_length", 2, "TRANSIENT"):
            prepared.execute([X])
        runs.append(others.execute_async([X]))
        assert eventually(lambda: local.scheduler.waiting == 3)
    finally:
        backend.may_finish.set()
    for run in runs:
        np.testing.assert_array_equal(run.result()[0], -X)


@pytest.mark.parametrize("spare", [0, -1])
def test_store_bytes(serve, tmp_path, spare):
    """A model that the store cannot keep still runs."""
    b = Builder()
    model = b.model(b.op("ADD", b.input([2000]), b.constant(np.ones(2000)), 0))
    assert 4096 < pb.Upload(model=encode_model(model)).ByteSize() <= 8192  # Two blocks.
    prepared = serve(store_folder=tmp_path, store_bytes=8192 + spare)().prepare(model)
    assert prepared.execute([np.ones(2000, "f")])[0].sum() == 4000
    assert len([*tmp_path.glob("*/[0-9a-f]*")]) == (spare == 0)
