"""Triton's system shared memory."""

import json
import os
import secrets
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2

import nndriver
from nndriver.server.calls.awaiting import completed
from nndriver.server.calls.inference import regions
from nndriver.server.calls.inference.refusals import Forbidden
from nndriver.server.calls.preparation import Caller
from nndriver.server.frontends.grpc_calls import caller_of
from nndriver.v1 import inference_pb2 as pb
from tests.server.inference.test_protocol import documents, reshaping
from tests.support.inference import adding, failing, serving, tensors
from tests.support.service import eventually

X = np.float32([1, 4, 2, 3])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "add.json").write_text(adding(1))
    (folder / "row.json").write_text(adding(1, [1, 2]))
    (folder / "pair.json").write_text(json.dumps(dict(documents())["pair"]))
    (folder / "text.tflite").write_bytes(reshaping("object"))
    with (
        nndriver.open(["reference", "litert"]) as device,
        serving(device, model_folder=folder, allow_shared_memory=True) as pair,
    ):
        yield pair


@pytest.fixture
def file():
    """8 bytes that belong to no region, X, and room for as much again."""
    path = Path(f"/dev/shm/nndriver-test-{secrets.token_hex(8)}")
    path.write_bytes(bytes(8) + X.tobytes() + bytes(16))
    yield path
    path.unlink()


@pytest.fixture
def client(served, file):
    client = served[1]
    client.register_system_shared_memory("region", f"/{file.name}", 32, 8)
    yield client
    client.unregister_system_shared_memory()
    client.unregister_cuda_shared_memory()


def shared_input(name="x", shape=(4,), datatype="FP32", region="region", size=16, offset=0):
    return triton.InferInput(name, shape, datatype).set_shared_memory(region, size, offset)


def shared_output(name="y", size=16, offset=16):
    output = triton.InferRequestedOutput(name)
    output.set_shared_memory("region", size, offset)
    return output


def written(file):
    return np.frombuffer(file.read_bytes(), np.float32, offset=24)


def is_open(file):
    return any(each.path == str(file) for each in psutil.Process().open_files())


def test_registration(client, file):
    assert "system_shared_memory" in client.get_server_metadata().extensions
    status = client.get_system_shared_memory_status().regions["region"]
    assert (status.key, status.offset, status.byte_size) == (f"/{file.name}", 8, 32)
    with failing("ALREADY_EXISTS", "already in manager"):
        client.register_system_shared_memory("region", file.name, 8)
    client.register_system_shared_memory("other", file.name, 8)
    client.unregister_system_shared_memory("region")
    assert [*client.get_system_shared_memory_status().regions] == ["other"] and is_open(file)
    with failing("NOT_FOUND", "Unable to find"):
        client.get_system_shared_memory_status("region")
    with failing("NOT_FOUND", "input 'x': Unable to find"):
        client.infer("add", [shared_input()])
    client.unregister_system_shared_memory()
    assert eventually(lambda: not is_open(file))


@pytest.mark.parametrize(("model", "shape"), [("add", [4]), ("row", [2, 2])])
def test_inputs_and_outputs_in_a_region(client, file, model, shape):
    result = client.infer(model, [shared_input(shape=shape)], outputs=[shared_output()])
    np.testing.assert_array_equal(written(file), X + 1)
    assert result.get_output("y").shape == shape
    assert result.get_response().raw_output_contents == [b""]


def test_some_tensors_in_a_region_and_others_in_the_messages(client, file):
    outputs = [shared_output("product"), triton.InferRequestedOutput("difference")]
    result = client.infer("pair", [shared_input("left"), *tensors(right=3 * X)], outputs=outputs)
    np.testing.assert_array_equal(result.as_numpy("difference"), -2 * X)
    np.testing.assert_array_equal(written(file), 3 * X * X)


def test_strings_in_a_region(client, file):
    file.write_bytes(bytes(8) + b"\1\0\0\0a\2\0\0\0bc".ljust(32))
    result = client.infer("text", [shared_input(shape=[2], datatype="BYTES", size=11)])
    assert result.as_numpy("y").tolist() == [[b"a", b"bc"]]


def test_a_key_cannot_leave_the_folder(client, file, tmp_path):
    (outside := tmp_path / "outside").write_bytes(bytes(16))
    for key in (f"../..{outside}", str(outside), "/", "..", f"{file.name}\0", "", "x" * 999):
        with failing("INVALID_ARGUMENT", "key must"):
            client.register_system_shared_memory("bad", key, 1)
    other = file.with_suffix(".other")
    for create in (lambda: other.symlink_to(outside), lambda: os.mkfifo(other), lambda: None):
        create()
        try:
            with failing("INVALID_ARGUMENT", "Unable to open|is not shared memory"):
                client.register_system_shared_memory("bad", other.name, 0)
        finally:
            other.unlink(missing_ok=True)


def test_offsets_and_sizes_are_checked(client, file):
    before = file.read_bytes()
    for size, offset in [(41, 0), (1, 40), (2**64 - 1, 2)]:
        with failing("INVALID_ARGUMENT", "do not fit .* which has 40"):
            client.register_system_shared_memory("bad", file.name, size, offset)
    for given, output, message in [
        (shared_input(offset=17), shared_output(), "input 'x': 16 bytes at offset 17 do not fit"),
        (shared_input(offset=-8), shared_output(), "an integer of 0 or more"),
        (shared_input(size=12), shared_output(), "takes 16 bytes, not 12"),
        (shared_input(), shared_output(offset=2**63 - 1), "output 'y': .* do not fit"),
        (shared_input(), shared_output(size=15), "is 15, and should be at least 16"),
    ]:
        with failing("INVALID_ARGUMENT", message):
            client.infer("add", [given], outputs=[output])
    assert file.read_bytes() == before


def test_a_truncated_region_fails_only_its_requests(client, file):
    os.truncate(file, 12)
    with failing("INVALID_ARGUMENT", "input 'x': the region 'region' was truncated"):
        client.infer("add", [shared_input()])
    with failing("INVALID_ARGUMENT", "output 'y': the region 'region' was truncated"):
        client.infer("add", tensors(x=X), outputs=[shared_output()])
    assert file.stat().st_size == 12
    np.testing.assert_array_equal(client.infer("add", tensors(x=X)).as_numpy("y"), X + 1)


def test_the_number_of_regions_is_bounded(file, monkeypatch):
    monkeypatch.setattr(regions, "MAX_REGIONS", 1)
    registry, caller = regions.Regions(is_allowed=True), Caller("a", is_local=True)
    registry.register(pb.SystemSharedMemoryRegisterRequest(name="a", key=file.name), caller)
    with pytest.raises(nndriver.DriverError, match="already has 1 regions"):
        registry.register(pb.SystemSharedMemoryRegisterRequest(name="b", key=file.name), caller)


def shared_request():
    request = service_pb2.ModelInferRequest(model_name="add", inputs=[shared_input()._get_tensor()])
    return pb.ModelInferRequest.FromString(request.SerializeToString())


def test_another_host_can_do_nothing_with_regions(served, client, file):
    server, far = served[0], Caller("far")
    for method, request in {
        "SystemSharedMemoryRegister": pb.SystemSharedMemoryRegisterRequest(name="a", key=file.name),
        "SystemSharedMemoryStatus": pb.SystemSharedMemoryStatusRequest(),
        "SystemSharedMemoryUnregister": pb.SystemSharedMemoryUnregisterRequest(),
        "ModelInfer": shared_request(),
    }.items():
        with pytest.raises(Forbidden, match="only for callers on the service's host"):
            server.on_loop(getattr(server.inference, method)(request, far))


@pytest.mark.parametrize(
    ("peer", "is_local"),
    [
        ("unix:", True),
        ("ipv4:127.0.0.1:9", True),
        ("ipv6:%5B::1%5D:9", True),
        ("ipv4:192.0.2.127:9", False),
        ("ipv6:%5B::1:1%5D:9", False),
    ],
)
def test_which_peers_are_local(peer, is_local):
    context = SimpleNamespace(peer=lambda: peer, invocation_metadata=tuple)
    assert caller_of(context).is_local == is_local


def test_an_execution_reads_its_region_at_each_run_until_that_is_unregistered(served, client, file):
    server, service = served[0], served[0].inference
    execution = server.on_loop(service.bind(shared_request(), [], Caller("a", is_local=True)))
    messages, views = [], execution.inputs.views([])
    for x in (X, 2 * X):
        request = execution.request(views)  # A slot makes it before the client has written.
        file.write_bytes(bytes(8) + x.tobytes() + bytes(16))
        message, (y,) = server.on_loop(completed(service.scheduler, request, execution.response))
        np.testing.assert_array_equal(y.view(np.float32), x + 1)
        messages.append(message)
    assert messages[0] is messages[1] and execution.is_current
    client.unregister_system_shared_memory("region")
    assert not execution.is_current
