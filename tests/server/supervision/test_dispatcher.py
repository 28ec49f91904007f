"""While a worker restarts, connections wait. The clients here are stock ones, which never retry."""

import json
import os
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
import trustme

from nndriver.transport.address import Address
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverStub
from nndriver.v1.local_pb2 import ShareRequest, ShareResponse
from tests.server.supervision import faulty
from tests.server.supervision.test_worker_supervisor import has_ended
from tests.support.inference import adding, tensors
from tests.support.models import Builder, negation
from tests.support.service import eventually

anywhere = pytest.mark.parametrize("where", [{}, {"listen": "127.0.0.1:0"}], ids=["socket", "port"])
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]


def ask(channel):
    return DriverStub(channel).GetCapabilities(pb.GetCapabilitiesRequest(), timeout=60).version


def ask_anew(service):
    with grpc.insecure_channel(service.address, OWN_CONNECTION) as channel:
        return ask(channel)


def connect(service):
    address = Address.parse(service.address)
    if not address.socket_path:
        return socket.create_connection(address.endpoint, 60)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    connection.connect(str(address.socket_path))
    return connection


def local_socket_of(service):
    with grpc.insecure_channel(service.address, OWN_CONNECTION) as channel:
        found = DriverStub(channel).GetCapabilities(pb.GetCapabilitiesRequest(), timeout=60)
    return Address.parse(service.address).local_socket(found.local_socket)


def connect_locally(path):
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(60)
    link.connect(path)
    return link


def kill(worker):
    worker.kill()
    assert eventually(lambda: has_ended(worker))


def suspend(worker):
    """Until the signal has taken effect, it could still accept a connection and then hold it."""
    worker.suspend()
    assert eventually(lambda: worker.status() == psutil.STATUS_STOPPED)


@contextmanager
def device_gone(service):
    """No new worker can start meanwhile."""
    (service.signs / "absent").touch()
    yield
    (service.signs / "absent").unlink()


@anywhere
@pytest.mark.parametrize("workers", [1, 2])
def test_a_call_during_a_restart_is_answered(start, where, workers):
    service = start("--workers", workers, **where)
    with grpc.insecure_channel(service.address, OWN_CONNECTION) as earlier:
        version = ask(earlier)
        for _ in range(2):
            with ThreadPoolExecutor(9) as threads, device_gone(service):
                for worker in service.workers():
                    kill(worker)
                assert eventually(lambda: service.get("/readyz")[0] == 503)
                calls = [threads.submit(ask_anew, service) for _ in range(8)]
                calls.append(threads.submit(ask, earlier))
            assert [each.result() for each in calls] == [version] * 9
            assert eventually(lambda: service.metric("nndriver_worker_ready") == workers)
    if not where:
        assert stat.S_IMODE(Address.parse(service.address).socket_path.stat().st_mode) == 0o600
    # Connections that waited are the worker's own: the supervisor relays nothing.
    with connect(service) as connection:
        assert connection.recv(1)
        held = psutil.Process(service.process.pid).net_connections("all")
        address = Address.parse(service.address)
        local = str(address.socket_path) if address.socket_path else address.endpoint
        assert sum(each.laddr == local for each in held) == 1


@anywhere
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_connection_is_refused_at_any_moment(start, where, number):
    service, connections = start(**where), 0
    service.workers()[0].send_signal(number)
    while not any(each["event"] == "a new worker is ready" for each in service.log):
        with connect(service):
            connections += 1
        if connections > 100:  # Well within any backlog.
            assert eventually(lambda: service.restarts() and service.get("/readyz")[0] == 200)
    assert connections and ask_anew(service)


@anywhere
def test_a_client_of_shared_memory_waits_too(start, where):
    service = start(**where)
    path = local_socket_of(service)
    with device_gone(service):
        kill(service.workers()[0])
        link = connect_locally(path)
        link.send(ShareRequest(open_session=True).SerializeToString())
    with link:
        assert ShareResponse.FromString(link.recv(4096)).handle
    assert local_socket_of(service) == path


def test_a_tls_handshake_waits_too(start, tmp_path):
    authority = trustme.CA()
    pem = tmp_path / "service.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    service = start("--tls-cert", pem, "--tls-key", pem, listen="localhost:0")
    kill(service.workers()[0])
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    with grpc.secure_channel(service.address, credentials, OWN_CONNECTION) as channel:
        assert ask(channel)
    with pytest.raises(grpc.RpcError):
        ask_anew(service)


def test_a_call_waits_until_named_models_are_loaded(start, tmp_path):
    (tmp_path / "add.json").write_text(adding(1))
    b = Builder()
    (tmp_path / "slow.json").write_text(json.dumps(b.document(b.op("ABS", b.input([4])))))
    service = start(*(f"--model={name}={tmp_path / name}.json" for name in ("slow", "add")))
    kill(service.workers()[0])
    x = np.float32([-1, 2, -3, 4])
    with triton.InferenceServerClient(service.address) as client:
        assert client.is_model_ready("slow")
        np.testing.assert_array_equal(client.infer("add", tensors(x=x)).as_numpy("y"), x + 1)


@anywhere
def test_living_workers_take_new_connections(start, where):
    service = start("--workers", 2, **where)
    with device_gone(service):
        kill(service.workers()[0])
        assert all(ask_anew(service) for _ in range(12))
        assert service.metric("nndriver_worker_ready") == 1


def test_a_hung_worker_is_passed_over(start):
    service = start("--workers", 2)
    for worker in service.workers():
        suspend(worker)
        assert all(ask_anew(service) for _ in range(3))
        worker.resume()
    assert service.restarts() == 0


def test_the_wait_ends_when_no_worker_comes_back(start):
    service = start()
    path = local_socket_of(service)
    with device_gone(service):
        kill(service.workers()[0])
        with connect(service) as connection, connect_locally(path) as link:
            assert connection.recv(1) == link.recv(1) == b""
        with pytest.raises(grpc.RpcError) as caught:
            ask_anew(service)
        assert caught.value.code() is grpc.StatusCode.UNAVAILABLE
    assert eventually(lambda: service.get("/readyz")[0] == 200)
    assert ask_anew(service)


@anywhere
def test_a_service_that_drains_refuses_at_once(start, where):
    def is_refused():
        try:
            connect(service).close()
        except (ConnectionError, FileNotFoundError):
            return True

    service = start(**where)
    with service.connect(reconnect=0) as device:
        device.prepare(negation()).execute_async([np.float32([faulty.HANG] * 4)])
        assert eventually((service.signs / "running").exists)
        service.process.terminate()
        assert eventually(is_refused) and service.process.poll() is None
        os.kill(service.workers()[0].pid, signal.SIGKILL)
    assert service.process.wait(60) == 0
