"""The service, through the client and through the bare stubs."""

import gc
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

import nndriver
from nndriver.engine.device import LocalDevice
from nndriver.server.server import Server
from nndriver.transport.address import Address
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverStub
from tests.support.backends import Picky
from tests.support.messages import encode_model
from tests.support.models import NONE, Builder, negation, noise, refused
from tests.support.service import Watched, eventually, running_service

X = np.float32([1, 2, 3, 4])


@pytest.fixture
def backend():
    return Watched()


@pytest.fixture
def server(backend):
    with Server(LocalDevice({"watched": backend}), Address.parse("127.0.0.1:0")) as server:
        yield server


@pytest.fixture
def remote(server):
    with nndriver.connect(str(server.address), reconnect=0.1) as device:
        yield device


@pytest.fixture(params=["remote", "reference"])
def either(request):
    return request.getfixturevalue(request.param)


def test_capabilities_and_support(remote):
    (backend,) = remote.get_capabilities().backends
    assert (backend.name, backend.device_type.name) == ("watched", "CPU")
    b = Builder()
    model = b.model(b.op("NEG", b.op("RSQRT", b.input([2]))))
    assert remote.get_supported_operations(model) == [False, True]
    assert remote.explain_support(model)[0].refusals == {"watched": "RSQRT is not to my taste"}


def test_execution_with_timing(either):
    prepared = either.prepare(negation())
    assert [(i.name, i.dtype, i.shape) for i in prepared.inputs] == [("x", np.float32, (4,))]
    (output,), timing = prepared.execute_timed([X], kernels=True)
    assert output.tolist() == [-1, -2, -3, -4]
    assert output.flags.writeable
    assert 0 < timing.device_ns <= timing.driver_ns
    assert [(each.name, each.operations) for each in timing.kernels] == [("NEG", (0,))]


def test_models_and_tensors_above_four_megabytes(remote):
    b, weights, x = Builder(), noise((2_000_000,)), noise((2_000_000,), seed=1)
    prepared = remote.prepare(b.model(b.op("ADD", b.input(x.shape), b.constant(weights), NONE)))
    np.testing.assert_array_equal(prepared.execute([x])[0], x + weights)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X[:3]], r"input 0 \('x'\): it must have shape \[4\], not \[3\]"),
        ([X.astype(np.float64)], "it must be float32, not float64"),
        (["text"], "it must be float32"),
        ([[[1], [2, 3]]], "not an array"),
        ([None], "omitted"),
        ([X, X], "takes 1 input"),
        (X, "must be a list"),
    ],
)
def test_bad_request_and_the_service_goes_on(either, inputs, message):
    prepared = either.prepare(negation())
    with refused(message):
        prepared.execute(inputs)
    np.testing.assert_array_equal(prepared.execute([X])[0], -X)


def test_invalid_model_with_a_very_long_name(remote):
    b = Builder()
    with refused("operand 0"):
        remote.prepare(b.model(b.op("NEG", b.input([2], "TENSOR_FLOAT32", 0.5, name="é" * 50_000))))


def test_bare_stubs(server):
    def status_of(call, request):
        with pytest.raises(grpc.RpcError) as caught:
            call(request)
        assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert ("nndriver-status", "INVALID_ARGUMENT") in caught.value.trailing_metadata()
        return caught.value.details()

    with grpc.insecure_channel(str(server.address)) as channel:
        stub = DriverStub(channel)
        call = stub.OpenSession(pb.OpenSessionRequest())
        session, model = next(call).session, encode_model(negation())
        handle = stub.Prepare(pb.PrepareRequest(session=session, model=model)).handle

        def request(handle=handle, dtype="float32", data=None):
            tensor = pb.Tensor(dtype=dtype, shape=[4], data=data or X.tobytes())
            return pb.ExecuteRequest(handle=handle, inputs=[tensor])

        assert stub.Execute(request()).outputs[0].data == (-X).tobytes()
        assert "unknown handle" in status_of(stub.Execute, request(handle="guess"))
        assert "unknown dtype" in status_of(stub.Execute, request(dtype="object"))
        assert "3 bytes" in status_of(stub.Execute, request(data=b"abc"))
        assert "unknown session" in status_of(stub.Prepare, pb.PrepareRequest(model=model))
        assert "no model" in status_of(stub.Prepare, pb.PrepareRequest(session=session))
        foreign = pb.PrepareRequest(session=session, model=pb.Model(tflite=b"no model at all"))
        assert "not a .tflite" in status_of(stub.Prepare, foreign)
        stub.Release(pb.ReleaseRequest(handle=handle))
        assert "unknown handle" in status_of(stub.Execute, request())


def test_models_are_freed_when_released_dropped_or_disconnected(remote, backend):
    models = [remote.prepare(negation((size,))) for size in (4, 5, 6)]
    assert len(backend.alive) == 3
    models[0].release()
    assert len(backend.alive) == 2
    with refused("released"):
        models[0].execute([X])
    del models[1]
    gc.collect()
    assert eventually(lambda: len(backend.alive) == 1)
    remote.close()
    assert eventually(lambda: not backend.alive)
    with refused("closed", "DEVICE_UNAVAILABLE"):
        models[1].execute([X])


def test_models_are_freed_when_the_client_is_killed(server, backend):
    script = (
        "import sys, nndriver; from tests.support.models import negation;"
        "kept = nndriver.connect(sys.argv[1]).prepare(negation()); print(flush=True); input()"
    )
    command, pipe = [sys.executable, "-c", script, str(server.address)], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, cwd=Path(__file__).parents[2]
    ) as client:
        client.stdout.readline()
        assert len(backend.alive) == 1
        client.kill()
    assert eventually(lambda: not backend.alive)


def test_a_stop_lets_a_run_finish(server, remote, backend):
    prepared = remote.prepare(negation())
    backend.may_finish.clear()
    with ThreadPoolExecutor() as threads:
        result = threads.submit(prepared.execute, [X])
        assert backend.running.wait(60)
        stopping = threads.submit(server.stop)
        assert eventually(lambda: threads.submit(remote.get_capabilities).exception())
        backend.may_finish.set()
        np.testing.assert_array_equal(result.result()[0], -X)
        stopping.result()


def test_fallback_reaches_the_client():
    device = LocalDevice({"small": Picky(fails=lambda g: g.inputs[0].size > 2), "any": Picky()})
    with Server(device, Address.parse("localhost:0")) as server:
        prepared = nndriver.connect(str(server.address)).prepare(negation([0]))
        with pytest.warns(nndriver.FallbackWarning, match="small failed"):
            prepared.execute([X])
        assert prepared.placement == ["any"]


def test_sigterm_stops_cleanly_with_a_client_attached():
    with running_service("--compute", "reference") as (address, process):
        prepared = nndriver.connect(address, timeout=60, reconnect=0.1).prepare(negation())
        path = Address.parse(address).socket_path
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0
        assert not path.exists()
        with refused(address, "DEVICE_UNAVAILABLE"):
            prepared.execute([X])


def test_an_address_in_use_is_not_taken_over(server, reference, tmp_path):
    with refused("in use", "DEVICE_UNAVAILABLE"):
        Server(reference, server.address)
    address = Address(tmp_path / "s")
    with Server(reference, address), refused("a service already does", "DEVICE_UNAVAILABLE"):
        Server(reference, address)
    address.socket_path.write_text("notes")
    with refused("a file is there"):
        Server(reference, address)


def test_no_server(tmp_path):
    with refused("no service answered.*nndriver serve", "DEVICE_UNAVAILABLE"):
        nndriver.connect(f"unix:{tmp_path}/s", timeout=0.2)
    with refused("not an address"):
        nndriver.connect("nowhere")
