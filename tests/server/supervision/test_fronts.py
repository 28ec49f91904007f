"""A service with fronts, as its clients see it."""

import json
import os
import ssl
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPSConnection

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.utils import InferenceServerException

import nndriver
from nndriver.cores import usable_cores
from nndriver.server.supervision.front_count import default_fronts
from nndriver.transport.address import Address
from nndriver.transport.uploads import Upload
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverStub
from tests.server.supervision import faulty
from tests.server.supervision.test_dispatcher import OWN_CONNECTION, ask, kill
from tests.server.supervision.test_worker_supervisor import has_ended
from tests.support.inference import adding, tensors
from tests.support.models import negation
from tests.support.service import eventually

X = np.float32([1, 2, 3, 4])
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def fronted(start, tmp_path):
    (tmp_path / "add.json").write_text(adding(1))

    def fronted(*options, **where):
        model = f"--model=add={tmp_path}/add.json"
        return start("--fronts", 2, "--http", "127.0.0.1:0", model, *options, **where)

    return fronted


def children(service, role):
    return [x for x in service.workers() if f"nndriver.server.supervision.{role}" in x.cmdline()]


def http_address(service):
    assert eventually(lambda: any(each["event"] == "HTTP is on" for each in service.log))
    return next(each["address"] for each in service.log if each["event"] == "HTTP is on")


def http(service, path, x=None):
    tensor = x is not None and {"name": "x", "datatype": "FP32", "shape": [4], "data": x.tolist()}
    body = json.dumps({"inputs": [tensor]}).encode() if tensor else None
    try:
        with _DIRECT.open(f"http://{http_address(service)}/v2/{path}", body, 60) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def refusal(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, timeout=60)
    error = caught.value
    return error.code(), error.details(), tuple(error.trailing_metadata())


def execute_request(handle, x=X, **fields):
    tensor = pb.Tensor(dtype="float32", shape=[4], data=x.tobytes())
    return pb.ExecuteRequest(handle=handle, inputs=[tensor], **fields)


def check_our_client(service):
    for shared_memory in (False, True):
        with service.connect(shared_memory=shared_memory) as device:
            assert bool(device._connection.session().slots) == shared_memory
            prepared = device.prepare(negation())
            runs = [prepared.execute_async([X + i]) for i in range(200)]  # More than the slots.
            assert [run.result()[0][0] for run in runs] == [-1 - i for i in range(200)]
            with prepared.burst() as burst:
                for i in range(40):  # Enough for a front to begin spinning.
                    np.testing.assert_array_equal(burst.execute([X * i])[0], -X * i)
                with pytest.raises(nndriver.DriverError, match="a kernel faulted"):
                    burst.execute([np.float32([faulty.FAIL] * 4)])
                np.testing.assert_array_equal(burst.execute([X])[0], -X)


def check_stock_clients(service):
    with triton.InferenceServerClient(service.address) as client:
        assert client.is_server_ready() and client.get_model_metadata("add").name == "add"
        for i in range(3):
            result = client.infer("add", tensors(x=X * i), request_id=f"run {i}")
            np.testing.assert_array_equal(result.as_numpy("y"), X * i + 1)
            assert result.get_response().id == f"run {i}"
        with pytest.raises(InferenceServerException, match="NOT_FOUND.*unknown model"):
            client.infer("other", tensors(x=X))
        answers = []
        client.start_stream(lambda result, error: answers.append(error or result.as_numpy("y")))
        for name in ("add", "other", "add"):
            client.async_stream_infer(name, tensors(x=X))
        client.stop_stream()
        assert [*answers[0]] == [*answers[2]] == [*X + 1] and "unknown model" in str(answers[1])
    for i in range(3):
        assert http(service, "models/add/infer", X * i)[1]["outputs"][0]["data"] == [*X * i + 1]
    assert http(service, "models/add")[1]["name"] == "add"
    assert http(service, "models/other")[0] == http(service, "models/other/infer", X)[0] == 404


def check_bad_requests(service):
    with grpc.insecure_channel(service.address) as channel:
        stub = DriverStub(channel)
        session = stub.OpenSession(pb.OpenSessionRequest())
        model, _ = Upload.of(negation()).message(inline=True)
        prepared = stub.Prepare(pb.PrepareRequest(session=next(session).session, model=model))
        for name in (prepared.handle, prepared.key):
            for x in (X, X * 2):
                assert stub.Execute(execute_request(name, x)).outputs[0].data == (-x).tobytes()
        code, details, _ = refusal(stub.Execute, execute_request(prepared.handle, X[:3]))
        assert code is grpc.StatusCode.INVALID_ARGUMENT and "12 bytes are not" in details
        placed = execute_request(prepared.handle, output_place=pb.Place(pool="none"))
        assert "unknown session" in refusal(stub.Execute, placed)[1]
        assert refusal(channel.unary_unary("/nndriver.v1.Driver/Execute"), b"\x12\x7f")
        unknown = refusal(channel.unary_unary("/inference.GRPCInferenceService/Other"), b"")
        assert unknown[0] is grpc.StatusCode.UNIMPLEMENTED and "ModelInfer" in unknown[1]
        # The worker refuses this while the client is still sending.
        first = pb.Chunk(call=pb.Call(method="Prepare", attachment_size=2**40))
        for _ in range(10):
            chunks = iter([first, *[pb.Chunk(data=bytes(2**20))] * 8])
            assert "model_bytes" in refusal(stub.CallInChunks, chunks)[1]
        stub.Execute(execute_request(prepared.handle))
        stub.Release(pb.ReleaseRequest(handle=prepared.handle))
        assert ("nndriver-unknown", "1") in refusal(stub.Execute, execute_request(prepared.handle))[
            2
        ]
    assert service.metric("nndriver_run_seconds_count", model="add", status="NONE") == 8


def check_private_socket(service):
    (worker,) = children(service, "worker")
    names = {each.laddr for each in worker.net_connections("unix")}
    (name,) = (each for each in names if each.startswith("@nndriver-worker-"))
    with grpc.insecure_channel(f"unix-abstract:{name[1:]}") as channel:
        code = refusal(DriverStub(channel).GetCapabilities, pb.GetCapabilitiesRequest())[0]
    assert code is grpc.StatusCode.UNAUTHENTICATED


def test_every_client_is_served(fronted):
    service = fronted(listen="127.0.0.1:0")
    check_our_client(service)
    check_stock_clients(service)
    check_bad_requests(service)
    check_private_socket(service)
    assert service.restarts() == service.metric("nndriver_front_restarts_total") == 0
    everyone = service.workers()
    service.process.kill()
    assert len(everyone) == 3 and eventually(lambda: all(map(has_ended, everyone)))


def test_many_calls_get_their_own_answers_and_then_nothing_spins(fronted):
    service = fronted(listen="127.0.0.1:0")
    inputs = [X + each for each in range(200)]
    with nndriver.connect(service.address, shared_memory=False) as device:
        prepared = device.prepare(negation(X.shape))
        for x, future in [(x, prepared.execute_async([x])) for x in inputs]:
            np.testing.assert_array_equal(future.result(60)[0], -x)
        (worker,) = children(service, "worker")
        assert eventually(lambda: worker.cpu_percent(0.3) < 10)


def test_connections_are_spread_and_each_front_has_its_worker(fronted):
    service = fronted("--workers", 2, listen="127.0.0.1:0")
    found = set()
    with ExitStack() as opened:
        for _ in range(8):
            channel = opened.enter_context(grpc.insecure_channel(service.address, OWN_CONNECTION))
            found.add(DriverStub(channel).GetCapabilities(pb.GetCapabilitiesRequest()).local_socket)
        counts = [
            sum(each.status == psutil.CONN_ESTABLISHED for each in front.net_connections("tcp"))
            for front in children(service, "front")
        ]
    assert sum(counts) == 8 and min(counts) >= 3 and len(found) == 2


def test_tls_and_the_token_are_a_fronts_work(fronted, tmp_path):
    authority, pem, token = trustme.CA(), tmp_path / "service.pem", tmp_path / "token"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    token.write_text("sesame")
    options = "--tls-cert", pem, "--tls-key", pem, "--token-file", token
    service = fronted(*options, listen="localhost:0")
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    with grpc.secure_channel(service.address, credentials) as channel:
        stub = DriverStub(channel)
        for call, request in (
            (stub.Execute, execute_request("")),
            (stub.Release, pb.ReleaseRequest()),
        ):
            assert refusal(call, request)[0] is grpc.StatusCode.UNAUTHENTICATED
        metadata = [("authorization", "Bearer sesame")]
        assert stub.GetCapabilities(pb.GetCapabilitiesRequest(), metadata=metadata).version
    with grpc.insecure_channel(service.address) as channel, pytest.raises(grpc.RpcError):
        ask(channel)
    authority.configure_trust(context := ssl.create_default_context())
    port = Address.parse(http_address(service)).port
    connection = HTTPSConnection("localhost", port, timeout=60, context=context)
    for headers, status in ({}, 401), ({"Authorization": "Bearer sesame"}, 200):
        connection.request("GET", "/v2/models/add", headers=headers)
        assert connection.getresponse().status == status
        connection.close()
    refused = "nndriver_refused_requests_total"
    assert eventually(lambda: service.metric(refused, cause="access") == 3)


def test_kills_lose_no_request_of_our_client(fronted):
    service, stop, answered = fronted(), threading.Event(), []

    def load(first):
        with service.connect(shared_memory=False, reconnect=60) as device:
            prepared = device.prepare(negation())
            while not stop.is_set():
                np.testing.assert_array_equal(prepared.execute([X + first])[0], -X - first)
                answered.append(first)

    with ThreadPoolExecutor(2) as threads:
        loads = [threads.submit(load, first) for first in (0, 1)]
        try:
            for role in ("front", "worker", None):
                answered.clear()
                assert eventually(lambda: min(map(answered.count, (0, 1))) > 5)
                for child in children(service, role):
                    kill(child)
        finally:
            stop.set()
        assert [each.result() for each in loads] == [None, None]
    assert service.restarts() == 1 and service.metric("nndriver_front_restarts_total") == 2

    with service.connect(shared_memory=False, reconnect=60) as device:
        (prepared := device.prepare(negation())).execute([X])
        under_way = prepared.execute_async([np.float32([faulty.DAWDLE] * 4)])
        assert eventually((service.signs / "running").exists)
        kill(*children(service, "worker"))
        assert under_way.result()[0][0] == -faulty.DAWDLE
    (service.signs / "running").unlink()

    # A stock client is told at once, and its next call waits for the new worker.
    with triton.InferenceServerClient(service.address) as client, ThreadPoolExecutor(2) as threads:
        hang = np.float32([faulty.HANG] * 4)
        over_grpc = threads.submit(client.infer, "add", tensors(x=hang))
        assert eventually((service.signs / "running").exists)
        (service.signs / "running").unlink()
        over_http = threads.submit(http, service, "models/add/infer", hang)
        assert eventually(
            lambda: (service.signs / "running").exists() or service.metric("nndriver_queue_length")
        )
        kill(*children(service, "worker"))
        assert over_grpc.exception().status() == "StatusCode.UNAVAILABLE"
        assert over_http.result()[0] == 503
        np.testing.assert_array_equal(client.infer("add", tensors(x=X)).as_numpy("y"), X + 1)


def test_a_cancelled_call_leaves_the_queue_and_a_drain_finishes_the_rest(fronted):
    service, slow = fronted("--armnn-threads", 1), np.float32([faulty.DAWDLE] * 4)
    with (
        service.connect(shared_memory=False, reconnect=0) as device,
        grpc.insecure_channel(service.address, OWN_CONNECTION) as channel,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        prepared = device.prepare(negation())
        runs = [prepared.execute_async([slow]) for _ in range(4)]
        assert eventually(lambda: service.metric("nndriver_queue_length") >= 2)
        unwanted = prepared.execute_async([X])
        threading.Timer(0.3, unwanted.cancel).start()
        failed = "nndriver_run_seconds_count"
        assert eventually(lambda: service.metric(failed) > service.metric(failed, status="NONE"))
        service.process.terminate()
        assert [x.status for x in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
        assert [run.result()[0][0] for run in runs] == [-faulty.DAWDLE] * 4
        assert service.process.wait(20) == 0
    assert not [each for each in service.log if each["level"] == "error"]


@pytest.mark.parametrize(
    ("cores", "has_gpu", "fronts"), [(4, True, 0), (6, True, 3), (64, True, 8), (64, False, 0)]
)
def test_the_default_follows_the_cores(cores, has_gpu, fronts):
    assert default_fronts(cores, has_gpu) == fronts


def test_a_containers_quota_counts(tmp_path):
    (quota := tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cores(quota) == 1
    quota.write_text("max 100000\n")
    assert usable_cores(quota) == len(os.sched_getaffinity(0))
