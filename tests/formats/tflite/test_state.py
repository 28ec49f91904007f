"""Variables, streams and control flow, against LiteRT."""

import numpy as np
import pytest

import nndriver
from nndriver.backend import context
from tests.formats.tflite.stateful import STATEFUL, accumulator, opaque_lstm, two_signatures
from tests.support.litert import litert_stream, run_litert
from tests.support.models import assert_agree, noise, refused
from tests.support.nets import BOOL, FLOAT, built
from tests.support.service import running_service


def follow_litert(device, build):
    content, first = built(build)
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    pairs = [(prepared.stream(), litert_stream(content)) for _ in range(2)]
    for turn in range(10):
        stream, judge = pairs[turn % 2]
        inputs = [noise(each.shape, seed=turn * 9 + i) for i, each in enumerate(first)]
        assert_agree(stream.execute(inputs), judge(inputs))
    fresh = run_litert(content, first)
    assert_agree(prepared.execute(first), fresh)
    stream.reset()
    assert_agree(stream.execute(first), fresh)
    return prepared


@pytest.mark.parametrize("name", STATEFUL)
def test_two_interleaved_streams(device, name):
    follow_litert(device, STATEFUL[name])


def test_variable_tensors_leave_the_output_shape_known(reference):
    model = nndriver.Model.from_tflite(built(STATEFUL["sequence_lstm"])[0])
    assert [each.shape for each in reference.prepare(model).outputs] == [(2, 3, 4)]


def test_an_opaque_operator_keeps_its_state_in_the_stream():
    prepared = follow_litert(nndriver.open("reference,litert"), opaque_lstm)
    assert prepared.placement == ["reference", "litert"]


@pytest.fixture(params=["in process", "over gRPC"])
def either(request, reference):
    if request.param == "in process":
        yield reference
        return
    with (
        running_service("-c", "reference") as (address, _),
        nndriver.connect(address, 60) as remote,
    ):
        yield remote


def test_the_life_of_a_stream(either):
    prepared, one = (
        either.prepare(nndriver.Model.from_tflite(built(accumulator)[0])),
        np.float32([1, 1]),
    )
    with prepared.stream() as stream:
        stream.execute([one])[0][:] = 99
        with refused("shape"):
            stream.execute([one[:1]])
        assert stream.execute([one])[0].tolist() == [1, 0]
        stream.reset(keep_resources=True)
        assert stream.execute([one])[0].tolist() == [2, 1]
        stream.reset()
        assert stream.execute([one])[0].tolist() == [0, -1]
    with refused("closed"):
        stream.execute([one])


def test_signatures_share_variables_on_request(either):
    content, one = built(two_signatures)[0], np.float32([1, 1])
    names = nndriver.Model.from_tflite(content).signatures
    add, negate = (either.prepare(nndriver.Model.from_tflite(content, signature=n)) for n in names)
    first = add.stream()
    first.execute([one])
    assert negate.stream(sharing=first).execute([one])[0].tolist() == [-1, 0]
    assert negate.stream().execute([one])[0].tolist() == [0, 1]
    with refused("no signature 'subtract'; it has 'add', 'add_and_negate'"):
        nndriver.Model.from_tflite(content, signature="subtract")


def test_an_endless_loop_is_stopped(device, monkeypatch):
    def build(n):
        always = n.subgraph(lambda inner: inner.op("GREATER", inner.input((1,)), -1e9, to=BOOL))
        negate = n.subgraph(lambda inner: inner.op("NEG", inner.input((1,))))
        return n.op(
            "WHILE",
            n.input((1,)),
            to=FLOAT,
            table="While",
            condSubgraphIndex=always,
            bodySubgraphIndex=negate,
        )

    monkeypatch.setattr(context, "EXTENDED_LOOP_SECONDS", 0.05)
    content, inputs = built(build)
    with refused(r"operation 0 \(WHILE\): the loop did not end", "MISSED_DEADLINE_TRANSIENT"):
        device.prepare(nndriver.Model.from_tflite(content)).execute(inputs)


def test_a_subgraph_that_calls_itself():
    content, _ = built(lambda n: n.op("WHILE", n.input((1,), BOOL), table="While"))
    with refused("nest without end"):
        nndriver.Model.from_tflite(content)
