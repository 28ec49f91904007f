"""gRPC's standard health and reflection, and what a stop does to calls that wait."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from nndriver.server import server as server_module
from nndriver.server.frontends import health
from tests.support.inference import adding, serving, tensors
from tests.support.service import eventually

X = np.float32([1, 2, 3, 4])
SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
SERVICES = ["", "nndriver.v1.Driver", "inference.GRPCInferenceService"]


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(str(server.address)) as channel:
        yield channel


def test_a_service_without_named_models_serves_at_once(channel):
    stub = HealthStub(channel)
    assert {stub.Check(HealthCheckRequest(service=each)).status for each in SERVICES} == {SERVING}
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        stub.Check(HealthCheckRequest(service="other"))
    watch = stub.Watch(HealthCheckRequest(service="other"))
    assert next(watch).status == HealthCheckResponse.SERVICE_UNKNOWN


def test_from_start_to_stop(local, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(server_module, "DRAIN_SECONDS", 3600)  # Only a run may hold up the stop.
    (tmp_path / "add.json").write_text(adding(1))
    with (
        serving(local, load=False, model_folder=tmp_path) as (server, client),
        grpc.insecure_channel(str(server.address)) as channel,
    ):
        stub = HealthStub(channel)
        watch = stub.Watch(HealthCheckRequest(), timeout=120)
        assert next(watch).status == stub.Check(HealthCheckRequest()).status == NOT_SERVING
        server.load_models(strict=True)
        assert next(watch).status == stub.Check(HealthCheckRequest()).status == SERVING

        questions, streamed, answers = SimpleQueue(), SimpleQueue(), SimpleQueue()
        questions.put(ServerReflectionRequest(list_services=""))
        reflection = ServerReflectionStub(channel).ServerReflectionInfo(iter(questions.get, None))
        next(reflection)
        client.start_stream(lambda result, error: streamed.put(result or error))
        client.async_stream_infer("add", tensors(x=X))
        assert streamed.get(timeout=60).as_numpy("y") is not None
        backend.running.clear()
        backend.may_finish.clear()
        client.async_infer("add", tensors(x=X), lambda result, error: answers.put(result))
        assert backend.running.wait(60)

        stopping = ThreadPoolExecutor().submit(server.stop)
        assert [each.status for each in watch] == [NOT_SERVING]
        assert streamed.get(timeout=60).status() in (
            "StatusCode.CANCELLED",
            "StatusCode.UNAVAILABLE",
        )
        assert not stopping.done()
        backend.may_finish.set()
        np.testing.assert_array_equal(answers.get(timeout=60).as_numpy("y"), X + 1)
        stopping.result(timeout=60)
        questions.put(None)


def test_watches_are_bounded_and_end_with_their_clients(channel, monkeypatch):
    def opens():
        watches.append(stub.Watch(HealthCheckRequest()))
        try:
            return next(watches[-1]).status == SERVING
        except grpc.RpcError as error:
            assert error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
            return False

    monkeypatch.setattr(health, "MAX_WATCHES", 2)
    stub, watches = HealthStub(channel), []
    assert [opens() for _ in range(3)] == [True, True, False]
    watches[0].cancel()
    assert eventually(opens)


def test_reflection_is_enough_to_call_every_service(channel):
    calls = {
        "nndriver.v1.Driver": ("GetCapabilities", {}, "watched"),
        "inference.GRPCInferenceService": ("ServerLive", {}, "live: true"),
        "grpc.health.v1.Health": ("Check", {}, "status: SERVING"),
    } | {
        f"grpc.reflection.{version}.ServerReflection": (
            "ServerReflectionInfo",
            {"list_services": ""},
            "nndriver.v1.Driver",
        )
        for version in ("v1", "v1alpha")
    }
    database = ProtoReflectionDescriptorDatabase(channel)
    assert sorted(database.get_services()) == sorted(calls)
    pool = DescriptorPool(database)
    for service, (name, fields, expected) in calls.items():
        question = ServerReflectionRequest(file_containing_symbol=f"{service}.{name}")
        (answer,) = ServerReflectionStub(channel).ServerReflectionInfo(iter([question]))
        assert answer.file_descriptor_response.file_descriptor_proto
        method = pool.FindServiceByName(service).methods_by_name[name]
        request = GetMessageClass(method.input_type)(**fields).SerializeToString()
        (response,) = channel.stream_stream(f"/{service}/{name}")(iter([request]))
        assert expected in str(GetMessageClass(method.output_type).FromString(response))
