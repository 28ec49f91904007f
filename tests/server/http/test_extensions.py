"""Triton's statistics, shared memory and sequences, through `tritonclient.http`."""

import secrets
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.formats.tflite.stateful import accumulator
from tests.server.http.test_stock_client import X, tensor
from tests.support.http import http_front
from tests.support.inference import adding, serving
from tests.support.nets import built


@pytest.fixture
def address(local, tmp_path):
    (tmp_path / "add.json").write_text(adding(1))
    (tmp_path / "sum.tflite").write_bytes(built(accumulator)[0])
    with (
        serving(local, model_folder=tmp_path, allow_shared_memory=True) as (server, _),
        http_front(server) as http,
    ):
        yield http.address


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


@pytest.fixture
def file():
    """X, and room for as much again."""
    path = Path(f"/dev/shm/nndriver-test-{secrets.token_hex(8)}")
    path.write_bytes(X.tobytes() + bytes(16))
    yield path
    path.unlink()


def test_statistics(client):
    client.infer("add", [tensor("x", X)])
    (stats,) = client.get_inference_statistics("add", "1")["model_stats"]
    assert (stats["inference_count"], stats["inference_stats"]["success"]["count"]) == (1, 1)
    assert stats["inference_stats"]["cache_hit"] == {"count": 0, "ns": 0}
    everything = client.get_inference_statistics()["model_stats"]
    assert [each["name"] for each in everything] == ["add", "sum"]


def test_shared_memory(client, file):
    client.register_system_shared_memory("region", f"/{file.name}", 32)
    status = {"name": "region", "key": f"/{file.name}", "offset": 0, "byte_size": 32}
    assert client.get_system_shared_memory_status() == [status]
    x, y = triton.InferInput("x", [4], "FP32"), triton.InferRequestedOutput("y")
    x.set_shared_memory("region", 16)
    y.set_shared_memory("region", 16, 16)
    assert "data" not in client.infer("add", [x], outputs=[y]).get_output("y")
    assert file.read_bytes()[16:] == (X + 1).tobytes()
    np.testing.assert_array_equal(client.infer("add", [x]).as_numpy("y"), X + 1)
    client.unregister_system_shared_memory("region")
    assert client.get_system_shared_memory_status() == []


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "origin"])
def test_a_relayed_request_gets_no_shared_memory(client, file, header):
    with pytest.raises(InferenceServerException) as caught:
        client.register_system_shared_memory("r", f"/{file.name}", 32, headers={header: "far"})
    assert caught.value.status() == "403"


def test_a_sequence_outlasts_its_connections(address):
    def add(**flags):
        with triton.InferenceServerClient(address) as client:
            name = client.get_model_metadata("sum")["inputs"][0]["name"]
            result = client.infer("sum", [tensor(name, np.float32([2, 2]))], sequence_id=7, **flags)
        return result.as_numpy(result.get_response()["outputs"][0]["name"])[0]

    assert [add(sequence_start=True), add(), add(sequence_end=True)] == [1, 3, 5]
