"""The client's token and TLS."""

import asyncio
import socket
import subprocess
import threading
from contextlib import suppress

import numpy as np
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import nndriver
from nndriver.server.access.tokens import Access
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address
from tests.support.inference import adding
from tests.support.models import negation, refused
from tests.support.replica import ONE, Replica, counter
from tests.support.service import NNDRIVER

X = np.float32([1, 2, 3, 4])
TOKEN = "s3cret-Token/+="
PATIENCE = 60
"""A refusal does not wait for it, and one that did would say that no service answered."""
SERVICE = {"tls_cert": "service.pem", "tls_key": "service.key"}
MUTUAL = SERVICE | {"tls_client_ca": "ca.pem"}
CLIENT = {"tls_ca": "ca.pem", "tls_cert": "client.pem", "tls_key": "client.key"}
STRANGER = {"tls_cert": "stranger.pem", "tls_key": "stranger.key"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    ours, other = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(tmp_path / "ca.pem")
    other.cert_pem.write_to_path(tmp_path / "other-ca.pem")
    for name, authority in {"service": ours, "client": ours, "stranger": other}.items():
        certificate = authority.issue_cert(
            *(["127.0.0.1", "localhost"] * (name == "service")), name
        )
        certificate.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        certificate.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    (tmp_path / "token").write_text(TOKEN)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def guarded(files):
    def start(**names):
        return Replica(Settings(access=Access(**{key: files / x for key, x in names.items()})))

    return start


def assert_served(service, **credentials):
    with nndriver.connect(str(service.address), PATIENCE, **credentials) as device:
        assert (device.prepare(negation()).execute([X])[0] == -X).all()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_every_call_carries_them_also_after_a_restart(guarded, shared_memory):
    with guarded(**MUTUAL, token_file="token") as service:
        options = {"shared_memory": shared_memory, "token": f"{TOKEN}\n", **CLIENT}
        with nndriver.connect(str(service.address), **options) as device:
            prepared = device.prepare_in_background(negation()).result(60)
            prepared.release()
            assert not service.backend.alive
            prepared = device.prepare(counter())
            burst = prepared.burst()
            for _ in range(2):
                for run in (prepared.execute, burst.execute, prepared.stream().execute):
                    assert run([ONE])[0][0] == 0
                assert prepared.execute_async([ONE]).result(60)[0][0] == 0
                service.vanish()
                service.start()


def test_asyncio_takes_them_too(guarded):
    async def main(address):
        async with await nndriver.connect_async(address, token=TOKEN, tls=True, **CLIENT) as device:
            return await (await device.prepare(negation())).execute([X])

    with guarded(**MUTUAL, token_file="token") as service:
        assert (asyncio.run(main(str(service.address)))[0] == -X).all()


def test_the_environment_serves_the_commands(guarded, files, monkeypatch):
    for name, value in {**CLIENT, "token": TOKEN}.items():
        monkeypatch.setenv(f"NNDRIVER_{name.upper()}", value)
    (files / "add.json").write_text(adding(1))
    with guarded(**MUTUAL, token_file="token") as service:
        command = [*NNDRIVER, "inspect", "add.json", "--server", str(service.address)]
        assert "watched" in subprocess.run(command, capture_output=True, text=True).stdout
        with refused("the token is wrong"):
            assert_served(service, token="an argument goes first")
    with guarded() as service:
        assert_served(service, tls=False)


def test_the_systems_roots(guarded, monkeypatch):
    with guarded(**SERVICE) as service:
        monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
        assert_served(service, tls=True)
        monkeypatch.setenv("SSL_CERT_FILE", "other-ca.pem")
        with refused("not trusted"):
            assert_served(service, tls=True)


def test_tls_on_a_unix_socket(reference, files):
    access = Access(**{key: files / name for key, name in SERVICE.items()})
    with Server(reference, Address(files / "s"), Settings(access=access)) as service:
        assert_served(service, tls_ca="ca.pem")
        with refused("it uses TLS"):
            assert_served(service)


@pytest.mark.parametrize(
    ("access", "credentials", "cause"),
    [
        ({"token_file": "token"}, {}, "needs a token.*NNDRIVER_TOKEN"),
        ({"token_file": "token"}, {"token": "guess"}, "the token is wrong"),
        ({}, {"tls_ca": "ca.pem"}, "handshake.*it does not use TLS"),
        (SERVICE, {}, "handshake.*it uses TLS"),
        (MUTUAL, {}, "handshake.*it uses TLS"),
        (SERVICE, {"tls_ca": "other-ca.pem"}, "handshake.*not trusted"),
        (STRANGER, {"tls_ca": "other-ca.pem"}, "handshake.*another host name"),
        (MUTUAL, {"tls_ca": "ca.pem"}, "handshake.*wants a client's certificate"),
        (MUTUAL, CLIENT | STRANGER, "handshake.*does not accept the certificate stranger.pem"),
    ],
)
def test_a_refusal_names_its_cause(guarded, access, credentials, cause):
    with guarded(**access) as service, refused(cause):
        assert_served(service, **credentials)


def test_a_token_that_changes_with_a_restart_is_not_waited_for(guarded, files):
    with guarded(token_file="token") as service:
        device = nndriver.connect(str(service.address), token=TOKEN, reconnect=PATIENCE)
        prepared = device.prepare(negation())
        service.vanish()
        (files / "token").write_text("another")
        service.start()
        with refused("the token is wrong"):
            prepared.execute([X])


@pytest.mark.parametrize("credentials", [{}, CLIENT], ids=["clear", "TLS"])
def test_a_forwarded_port_with_no_service_yet_is_waited_for(credentials):
    def hang_up():
        with suppress(OSError):
            while True:
                listener.accept()[0].close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=hang_up, daemon=True).start()
        with refused("no service answered", "DEVICE_UNAVAILABLE"):
            nndriver.connect(f"127.0.0.1:{listener.getsockname()[1]}", 0.3, **credentials)
        listener.shutdown(socket.SHUT_RDWR)


def test_a_token_never_leaves_the_host_in_clear_text(guarded, monkeypatch):
    with guarded(**SERVICE, token_file="token") as secure, guarded(token_file="token") as clear:
        assert_served(clear, token=TOKEN)
        monkeypatch.setattr(Address, "is_local", False)
        monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
        assert_served(secure, token=TOKEN, tls_ca="ca.pem")
        with refused("the token would travel to .* in clear text"):
            assert_served(clear, token=TOKEN)
        monkeypatch.setenv("NNDRIVER_TOKEN", TOKEN)
        with refused("NNDRIVER_TOKEN would travel"):
            assert_served(clear)


@pytest.mark.parametrize(
    ("credentials", "cause"),
    [
        ({"token": "two\nlines"}, "^the token must be one line of printable ASCII$"),
        ({"token": b"bytes"}, "must be a str"),
        ({"tls_ca": "absent"}, "cannot read tls_ca absent"),
        ({"tls_ca": "token"}, "holds no PEM certificate"),
        ({"tls_ca": "empty"}, "holds no PEM certificate"),
        ({"tls_cert": "client.pem"}, "needs both"),
        (CLIENT | {"tls_key": "stranger.key"}, "not a PEM certificate and its key"),
        (CLIENT | {"tls_key": "locked.key"}, "encrypted"),
        (CLIENT | {"tls_key": "-----BEGIN PRIVATE KEY-----"}, "^tls_key must be the path of"),
        (CLIENT | {"tls": False}, "tls=False cannot go with"),
    ],
)
def test_bad_credentials_fail_before_any_call(files, credentials, cause):
    key = serialization.load_pem_private_key((files / "client.key").read_bytes(), None)
    lock = serialization.BestAvailableEncryption(b"password")
    (files / "locked.key").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)
    )
    (files / "empty").touch()
    with refused(cause):
        nndriver.connect(f"unix:{files}/absent.sock", PATIENCE, **credentials)
