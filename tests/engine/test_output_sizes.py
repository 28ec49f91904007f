"""A caller with only so much room for the outputs, in process and over gRPC."""

import pickle

import numpy as np
import pytest

import nndriver
from nndriver.engine.state import StreamState
from nndriver.server.server import Server
from nndriver.transport.address import Address
from tests.formats.tflite.stateful import accumulator
from tests.support.models import Builder, negation, refused
from tests.support.nets import built

X = np.float32([1, 2, 3, 4])


@pytest.fixture(scope="module", params=["in process", "over gRPC"])
def driver(request, reference):
    if request.param == "in process":
        yield reference
        return
    with (
        Server(reference, Address.parse("127.0.0.1:0")) as server,
        nndriver.connect(str(server.address)) as remote,
    ):
        yield remote


def test_only_short_outputs_are_marked(driver):
    builder = Builder()
    source = builder.input([0])
    model = builder.model(builder.op("NEG", source), builder.op("RESHAPE", source, [2, -1]))
    prepared = driver.prepare(model)
    for sizes, sufficient in (([15, 16], [False, True]), ([99, 0], [True, False])):
        with pytest.raises(nndriver.ShortOutputError, match="comes out as") as caught:
            prepared.execute([X], output_sizes=sizes)
        error = pickle.loads(pickle.dumps(caught.value))
        assert error.status is nndriver.ErrorStatus.OUTPUT_INSUFFICIENT_SIZE
        assert (error.shapes, error.sufficient) == ([(4,), (2, 2)], sufficient)
    assert prepared.execute([X], output_sizes=[16, np.int64(99)])[0].tolist() == [-1, -2, -3, -4]
    assert prepared.execute([X[:2]], output_sizes=[15, 8])[1].tolist() == [[1], [2]]


@pytest.mark.parametrize("sizes", [[], [16, 16], [-1], [16.0], [2**64], 16])
def test_sizes_are_byte_counts(driver, sizes):
    with refused("a list of 1 byte count"):
        driver.prepare(negation()).execute([X], output_sizes=sizes)


def test_an_output_of_a_stated_shape_needs_its_own_size(driver):
    builder = Builder()
    output = builder.op("NEG", builder.input([4]))
    builder.operands[output]["dimensions"] = [4]
    prepared = driver.prepare(builder.model(output))
    assert prepared.execute([X], output_sizes=[16])[0].shape == (4,)
    for size in (15, 17):
        with refused(f"output 0 takes 16 bytes, not {size}"):
            prepared.execute([X], output_sizes=[size])


def test_a_short_run_leaves_the_variables(reference):
    content, inputs = built(accumulator)
    prepared, state = reference.prepare(nndriver.Model.from_tflite(content)), StreamState()

    def step(output_sizes=None):
        request = prepared.request(inputs)
        request.state, request.output_sizes = state, output_sizes
        return reference.scheduler.run(request)

    with pytest.raises(nndriver.ShortOutputError):
        step([1] * len(prepared.outputs))
    np.testing.assert_array_equal(step(), prepared.execute(inputs))
