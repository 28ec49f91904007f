"""Named models, and the stock client of the Open Inference Protocol."""

import json
from contextlib import contextmanager

import grpc
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address
from tests.support.models import Builder


def adding(amount, dimensions=(4,)):
    """The content of a file whose model gives x + amount."""
    b = Builder()
    total = b.op("ADD", b.input(dimensions, name="x"), b.constant([amount]), 0)
    b.operands[total]["name"] = "y"
    return json.dumps(b.document(total))


@contextmanager
def serving(device, *, load=True, **settings):
    """Gives (server, client)."""
    with Server(device, Address.parse("127.0.0.1:0"), Settings(**settings)) as server:
        if load:
            server.load_models(strict=True)
        with triton.InferenceServerClient(str(server.address)) as client:
            yield server, client


def await_ready(address):
    with grpc.insecure_channel(address, [("grpc.max_reconnect_backoff_ms", 200)]) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch
        answers = watch(health_pb2.HealthCheckRequest(), timeout=120, wait_for_ready=True)
        assert any(each.status == each.SERVING for each in answers)


def tensors(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


@contextmanager
def failing(code, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        yield
    assert caught.value.status() == f"StatusCode.{code}"
