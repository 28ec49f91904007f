"""A request is refused before anything is compiled or allocated for it, and is counted."""

import numpy as np
import pytest

from nndriver import budget, limits
from nndriver.client.transports.rpc import inline_request
from nndriver.server.monitoring import metrics
from nndriver.v1 import driver_pb2 as pb
from tests.support.messages import encode_model
from tests.support.models import negation, refused
from tests.support.service import eventually

WRONG = [[np.zeros((2, 2), np.float32)], [np.zeros(4, np.int32)], []]


@pytest.fixture(autouse=True)
def metered(monkeypatch):
    monkeypatch.setattr(metrics, "is_on", True)


def refusals():
    labels = {"model": "", "status": "INVALID_ARGUMENT"}
    return metrics._registry.get_sample_value("nndriver_run_seconds_count", labels) or 0


@pytest.mark.parametrize("inputs", WRONG)
def test_wrong_inputs_compile_no_plan(anywhere, backend, inputs):
    prepared = anywhere.prepare(negation([0]))
    before = len(backend.alive)
    with refused("input"):
        prepared.execute(inputs)
    assert len(backend.alive) == before


@pytest.mark.parametrize("inputs", WRONG)
@pytest.mark.parametrize("is_upload", [False, True])
def test_wrong_inputs_are_counted_and_compile_no_model(remote, backend, inputs, is_upload):
    fields = {"upload": pb.Upload(model=encode_model(negation()))}
    if not is_upload:
        fields = (_prepared := remote.prepare(negation())).model.binding.fields
    compiled, counted = len(backend.alive), refusals()
    backend.compile = None
    with refused("input"):
        remote._connection.session().call("Execute", inline_request(fields, inputs))
    assert eventually(lambda: refusals() == counted + 1)
    assert len(backend.alive) == compiled


@pytest.mark.usefixtures("no_garbage")
def test_a_message_counts_for_as_long_as_its_request_waits(far, local, backend):
    x = np.zeros(2**20, np.float32)
    prepared = far.prepare(negation(x.shape))
    backend.may_finish.clear()
    before, running = budget.bytes_in_use(), prepared.execute_async([x])
    assert backend.running.wait(60)
    held = budget.bytes_in_use()
    assert held >= before + x.nbytes
    with (
        limits.applied(limits.Limits(memory_bytes=held + x.nbytes, client_memory_percent=100)),
        refused("the request's message", "RESOURCE_EXHAUSTED_TRANSIENT"),
    ):
        prepared.execute([x])
    backend.may_finish.set()
    running.result(60)
    assert eventually(lambda: budget.bytes_in_use() <= before)
