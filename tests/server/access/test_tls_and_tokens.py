"""TLS, client certificates and the bearer token, as plain gRPC and tritonclient meet them."""

import codecs
import os
import subprocess
from contextlib import contextmanager, nullcontext

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha import reflection_pb2
from tritonclient.grpc import service_pb2

from nndriver.cli.serve.access_options import checked_access
from nndriver.server.access.tokens import Access
from nndriver.transport.address import Address
from nndriver.v1 import driver_pb2
from nndriver.v1.driver_pb2_grpc import DriverStub
from tests.support.inference import adding, failing, serving, tensors
from tests.support.models import refused
from tests.support.service import NNDRIVER

X = np.float32([1, 2, 3, 4])
TOKEN = "s3cret-Token/+="
BEARER = {"authorization": f"Bearer {TOKEN}"}
PEM, PKCS8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
LOOPBACK = Address.parse("127.0.0.1:0")


def issue(folder, name, authority):
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
    certificate.private_key_pem.write_to_path(folder / f"{name}.key")


@pytest.fixture(autouse=True)
def files(tmp_path):
    """A service and a client under one authority, and a stranger under another."""
    ours, other = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(tmp_path / "ca.pem")
    other.cert_pem.write_to_path(tmp_path / "other-ca.pem")
    for name, authority in {"service": ours, "client": ours, "stranger": other}.items():
        issue(tmp_path, name, authority)
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    (tmp_path / "add.json").write_text(adding(1))
    return tmp_path


@pytest.fixture
def guarded(reference, files):
    @contextmanager
    def start(**names):
        access = Access(**{field: files / name for field, name in names.items()})
        with serving(reference, model_folder=files, access=access) as (server, _):
            yield str(server.address)

    return start


def connect(address, files, ca="ca", identity=None):
    pair = (files / f"{identity}.key", files / f"{identity}.pem") if identity else (None, None)
    return triton.InferenceServerClient(
        address,
        ssl=ca is not None,
        root_certificates=ca and files / f"{ca}.pem",
        private_key=pair[0],
        certificate_chain=pair[1],
        channel_args=[("grpc.use_local_subchannel_pool", 1)],
    )


def assert_served(client, headers=None):
    with client:
        result = client.infer("add", tensors(x=X), headers=headers)
    np.testing.assert_array_equal(result.as_numpy("y"), X + 1)


def assert_shut_out(client):
    with client, failing("UNAVAILABLE", None):
        client.is_server_live()


def test_tls(guarded, files):
    for name in ("service.pem", "service.key"):  # As an editor on Windows saves them.
        content = (files / name).read_bytes().replace(b"\n", b"\r\n")
        (files / name).write_bytes(codecs.BOM_UTF8 + content)
    with guarded(tls_cert="service.pem", tls_key="service.key") as address:
        assert_served(connect(address, files))
        assert_shut_out(connect(address, files, ca=None))
        assert_shut_out(connect(address, files, ca="other-ca"))


def test_mutual_tls(guarded, files):
    with guarded(tls_cert="service.pem", tls_key="service.key", tls_client_ca="ca.pem") as address:
        assert_served(connect(address, files, identity="client"))
        assert_shut_out(connect(address, files))
        assert_shut_out(connect(address, files, identity="stranger"))


def test_renewed_files_are_taken_up_once_they_fit(guarded, files, caplog):
    with guarded(tls_cert="service.pem", tls_key="service.key", tls_client_ca="ca.pem") as address:
        (files / "service.pem").write_bytes((files / "stranger.pem").read_bytes())
        for _ in range(2):
            assert_served(connect(address, files, identity="client"))
        assert caplog.text.count("the earlier TLS files stay in use") == 1
        (files / "service.key").write_bytes((files / "stranger.key").read_bytes())
        assert_served(connect(address, files, "other-ca", "client"))
        assert_shut_out(connect(address, files, "other-ca"))
        (files / "ca.pem").write_bytes((files / "other-ca.pem").read_bytes())
        assert_served(connect(address, files, "other-ca", "stranger"))
        assert_shut_out(connect(address, files, "other-ca", "client"))


def test_every_call_but_the_probes_needs_the_token(guarded):
    services = [
        service
        for module in (driver_pb2, service_pb2, reflection_pb2)
        for service in module.DESCRIPTOR.services_by_name.values()
    ]
    methods = [f"/{each.full_name}/{name}" for each in services for name in each.methods_by_name]
    methods.append("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    with guarded(token_file="token") as address, grpc.insecure_channel(address) as channel:
        codes = {each: channel.unary_unary(each).future(b"", timeout=60).code() for each in methods}
        health = HealthStub(channel)
        assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        assert next(health.Watch(HealthCheckRequest())).status == HealthCheckResponse.SERVING
        request = driver_pb2.GetCapabilitiesRequest()
        assert DriverStub(channel).GetCapabilities(request, metadata=[*BEARER.items()]).backends
    for name in ("ServerLive", "ServerReady"):
        assert codes.pop(f"/inference.GRPCInferenceService/{name}") is grpc.StatusCode.OK
    assert set(codes.values()) == {grpc.StatusCode.UNAUTHENTICATED}


def test_only_the_very_token_passes(guarded, files):
    with guarded(token_file="token") as address:
        for value in (f"Bearer {TOKEN}", f"bearer  {TOKEN}"):
            assert_served(connect(address, files, ca=None), {"authorization": value})
        for value in (
            *("", "Bearer", "Bearer ", TOKEN, f"Basic {TOKEN}"),
            *(f"Bearer {each}" for each in (TOKEN[:-1], TOKEN + "x", TOKEN.lower())),
        ):
            with failing("UNAUTHENTICATED", "token"):
                assert_served(connect(address, files, ca=None), {"authorization": value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["", "\r\n"])
def test_a_token_file_as_editors_save_it(guarded, files, encoding, end):
    (files / "token").write_bytes(f"{TOKEN}{end}".encode(encoding))
    with guarded(token_file="token") as address:
        assert_served(connect(address, files, ca=None), BEARER)


def test_without_a_token_no_call_is_intercepted():
    assert not checked_access(LOOPBACK, None, None, None, None, False).has_token


def test_bad_tokens(files, monkeypatch):
    def check(path, message):
        with refused(message):
            checked_access(LOOPBACK, None, None, None, path, False)

    for content, message in [
        ("", "--token-file is empty"),
        ("\ufeff\r\n", "--token-file is empty"),
        ("one\ntwo", "one line"),
        ("sécret", "printable ASCII"),
        ("x" * 4097, "at most 4096"),
    ]:
        (files / "token").write_text(content, "utf-8")
        check(files / "token", message)
    check(files / TOKEN, "^cannot read --token-file: No such file or directory$")
    os.mkfifo(files / "pipe")
    check(files / "pipe", "must be a regular file")
    monkeypatch.setenv("NNDRIVER_TOKEN", "")
    check(None, "NNDRIVER_TOKEN is empty")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("service.pem", None, None), "needs both"),
        ((None, None, "ca.pem"), "needs both"),
        (("absent", "service.key", None), "cannot read --tls-cert .*absent: No such"),
        (("service.key", "service.pem", None), "--tls-cert .* holds no PEM certificate"),
        (("cut.pem", "service.key", None), "--tls-cert .* or a damaged one"),
        (("service.pem", "service.pem", None), "--tls-key .* holds no PEM private key"),
        (("service.pem", "cut.key", None), "the key is damaged"),
        (("service.pem", "client.key", None), "not the key of the first certificate"),
        (("service.pem", "rsa.key", None), "not the key of the first certificate"),
        (("service.pem", "locked.key", None), "--tls-key .* is encrypted"),
        (("service.pem", "service.key", "empty"), "--tls-client-ca .* holds no PEM"),
        (("service.pem", "service.key", "token"), "--tls-client-ca .* holds no PEM"),
    ],
)
def test_bad_pem_files(files, names, message):
    (files / "empty").touch()
    for kind in ("pem", "key"):
        (files / f"cut.{kind}").write_bytes((files / f"service.{kind}").read_bytes()[:150])
    if "rsa.key" in names:
        trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(files / "rsa.key")
    locked = serialization.load_pem_private_key((files / "service.key").read_bytes(), None)
    (files / "locked.key").write_bytes(
        locked.private_bytes(PEM, PKCS8, serialization.BestAvailableEncryption(b"password"))
    )
    with refused(message):
        checked_access(LOOPBACK, *(name and files / name for name in names), None, False)


def test_kinds_of_key(guarded, files):
    model = x509.load_pem_x509_certificate((files / "service.pem").read_bytes())
    for key, is_taken in [
        (rsa.generate_private_key(65537, 2048), True),
        (ec.generate_private_key(ec.SECP384R1()), True),
        (ec.generate_private_key(ec.SECP521R1()), False),
        (ed25519.Ed25519PrivateKey.generate(), False),
    ]:
        times = model.not_valid_before_utc, model.not_valid_after_utc
        builder = x509.CertificateBuilder(model.subject, model.subject, key.public_key(), 1, *times)
        names = model.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        digest = None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
        own = builder.add_extension(names, critical=False).sign(key, digest)
        (files / "own.pem").write_bytes(own.public_bytes(PEM))
        (files / "own.key").write_bytes(key.private_bytes(PEM, PKCS8, serialization.NoEncryption()))
        with (
            nullcontext() if is_taken else refused("a key of RSA, P-256 or P-384"),
            guarded(tls_cert="own.pem", tls_key="own.key") as address,
        ):
            assert_served(connect(address, files, ca="own"))


def test_beyond_loopback_needs_tls_and_a_check_of_who_calls(files):
    everywhere = Address.parse("0.0.0.0:50051")  # Only checked: nothing listens.
    tls, clear = (files / "service.pem", files / "service.key"), (None, None)
    ca, token = files / "ca.pem", files / "token"
    assert checked_access(everywhere, *tls, ca, None, False).tls_client_ca == ca
    assert checked_access(everywhere, *tls, None, token, False).has_token
    for options, message in [
        ((*clear, None, None), "anyone who can reach"),
        ((*tls, None, None), "anyone who can reach"),
        ((*clear, None, token), "in clear text"),
    ]:
        with refused(f"{message}.*--allow-insecure"):
            checked_access(everywhere, *options, False)
        checked_access(everywhere, *options, True)
        checked_access(LOOPBACK, *options, False)


def test_the_command_keeps_the_token_to_itself(files):
    options = "--tls-cert service.pem --tls-key service.key --tls-client-ca ca.pem --model-folder ."
    command = [*NNDRIVER, "serve", "-v", "-c", "reference", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(
        [*command, *options.split()],
        cwd=files,
        env=os.environ | {"NNDRIVER_TOKEN": TOKEN},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            address = (first := process.stderr.readline()).partition(" on ")[2].split()[0]
            assert_served(connect(address, files, identity="client"), BEARER)
            with failing("UNAUTHENTICATED", "the token is wrong"):
                wrong = {"authorization": f"Bearer {TOKEN}x"}
                assert_served(connect(address, files, identity="client"), wrong)
            children = psutil.Process(process.pid).children(recursive=True)
            assert children and TOKEN not in str([each.cmdline() for each in children])
        finally:
            process.terminate()
        assert TOKEN not in first + process.stderr.read()
