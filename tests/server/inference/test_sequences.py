"""Triton's sequences, on a model whose output grows by each input."""

from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc as triton

from nndriver import limits
from nndriver.server.calls.inference import sequences
from nndriver.server.calls.preparation import Caller
from nndriver.server.models import named
from nndriver.v1 import inference_pb2 as pb
from tests.formats.tflite.stateful import accumulator, branch
from tests.support.inference import failing, serving, tensors
from tests.support.models import refused
from tests.support.nets import built
from tests.support.service import eventually


@pytest.fixture
def served(local, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(named, "POLL_SECONDS", 0.02)
    (tmp_path / "sum.tflite").write_bytes(built(accumulator)[0])
    with serving(local, model_folder=tmp_path) as pair:
        yield pair
        backend.may_finish.set()


@pytest.fixture
def client(served):
    return served[1]


def amount_of(client, amount):
    name = client.get_model_metadata("sum").inputs[0].name
    return tensors(**{name: np.float32([amount, amount])})


def total_in(result):
    return result.as_numpy(result.get_response().outputs[0].name)[0] + 1  # It starts from -1.


def add(client, amount, identifier=0, start=False, end=False):
    flags = {"sequence_start": start, "sequence_end": end}
    return total_in(client.infer("sum", amount_of(client, amount), sequence_id=identifier, **flags))


def test_each_sequence_has_its_own_variables(served, client):
    config = client.get_model_config("sum").config
    assert config.sequence_batching.max_sequence_idle_microseconds == 60_000_000
    assert [add(client, 1, 7, start=True), add(client, 10, "7", start=True)] == [1, 10]
    assert [add(client, 2, 7), add(client, 20, "7"), add(client, 5), add(client, 5)] == [
        3,
        30,
        5,
        5,
    ]
    assert add(client, 4, 7, start=True) == 4
    assert [add(client, 1, 7, end=True), add(client, 1, "7", end=True)] == [5, 31]
    assert add(client, 1, 8, start=True, end=True) == 1
    assert not served[0].inference.sequences


def test_a_step_needs_a_start_and_a_start_needs_an_identifier(served, client):
    add(client, 1, 7, start=True, end=True)
    for identifier in (7, "new"):
        with failing(
            "INVALID_ARGUMENT", f"sequence {identifier} to model 'sum' must .* START flag"
        ):
            add(client, 1, identifier)
    for identifier, message in [(-1, "0 or more"), ("x" * 2000, "1024 characters")]:
        with failing("INVALID_ARGUMENT", message):
            add(client, 1, identifier, start=True)
    request = pb.ModelInferRequest(model_name="sum")
    request.inputs.add(name=amount_of(client, 0)[0].name(), datatype="FP32", shape=[2])
    request.parameters["sequence_start"].bool_param = True
    with refused("non-zero or non-empty correlation ID"):
        served[0].on_loop(served[0].inference.bind(request, [8], Caller("a")))


def test_a_malformed_step_leaves_its_sequence_as_it_was(client):
    add(client, 1, 7, start=True)
    with failing("INVALID_ARGUMENT", "lacks the input"):
        client.infer("sum", [], sequence_id=7, sequence_end=True)
    assert add(client, 1, 7) == 2


def test_steps_from_several_clients_run_in_the_order_of_arrival(client, local, backend):
    add(client, 0, 7, start=True)
    backend.may_finish.clear()
    backend.running.clear()
    totals = SimpleQueue()
    for step, sender in enumerate("aaaabb"):
        client.async_infer(
            "sum",
            amount_of(client, 2**step),
            lambda result, error: totals.put(total_in(result)),
            sequence_id=7,
            headers={"nndriver-client": sender},
        )
        assert backend.running.wait(60)
        assert eventually(lambda step=step: local.scheduler.waiting == step)
    backend.may_finish.set()
    assert sorted(totals.get(timeout=60) for _ in range(6)) == [1, 3, 7, 15, 31, 63]


def test_sequences_on_a_stream(served):
    totals = SimpleQueue()
    with triton.InferenceServerClient(str(served[0].address)) as client:
        client.start_stream(lambda result, error: totals.put(total_in(result)))
        for step in range(6):
            given, identifier = amount_of(client, 1 + step % 2), 1 + step % 2
            client.async_stream_infer("sum", given, sequence_id=identifier, sequence_start=step < 2)
        assert [totals.get(timeout=60) for _ in range(6)] == [1, 2, 2, 4, 3, 6]


def test_an_idle_sequence_expires(served, client):
    add(client, 1, 7, start=True)
    with limits.applied(limits.Limits(sequence_idle_seconds=0.01)):
        assert eventually(lambda: not served[0].inference.sequences)
    with failing("INVALID_ARGUMENT", "START flag"):
        add(client, 1, 7)


def test_sequences_are_bounded(client, monkeypatch):
    add(client, 1, 1, start=True)
    with limits.applied(limits.Limits(sequences=1)):
        with failing("RESOURCE_EXHAUSTED", "sequences=1"):
            add(client, 1, 2, start=True)
        assert add(client, 1, 1, end=True) == 2 and add(client, 1, 2, start=True) == 1
    with limits.applied(limits.Limits(memory_bytes=1)), failing("RESOURCE_EXHAUSTED", "a sequence"):
        add(client, 1, 3, start=True)
    monkeypatch.setattr(sequences, "MAX_SEQUENCES", 1)
    with failing("RESOURCE_EXHAUSTED", "already has 1 sequences"):
        add(client, 1, 3, start=True)


def test_variables_do_not_pass_to_another_file(served, client, tmp_path):
    add(client, 1, 7, start=True)
    before = served[0].named_models.entry("sum").model
    (tmp_path / "sum.tflite").write_bytes(built(branch)[0])
    assert eventually(lambda: served[0].named_models.entry("sum").model is not before)
    with failing("INVALID_ARGUMENT", "START flag"):
        add(client, 1, 7)
