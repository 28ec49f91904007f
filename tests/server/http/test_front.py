"""Who may call the HTTP front end, and how it stops."""

import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from nndriver.server.access.tokens import Access
from nndriver.server.monitoring import metrics
from tests.server.http.test_requests import ADD, GOOD, assert_error
from tests.support.http import answer_of, http_front
from tests.support.service import eventually


def test_only_health_needs_no_token(named, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("secret")
    monkeypatch.setattr(metrics, "count_refusal", (refusals := []).append)
    with http_front(named, Access(token_file=tmp_path / "token")) as http:
        assert http.ask("/v2/health/live").status == http.ask("/v2/health/ready").status == 200
        for path in ("/v2", "/v2/models/add/ready", "/v2/health/live/../../models/add", "/none"):
            assert_error(http.ask(path), 401, "needs a token")
        assert_error(http.ask(ADD, b"", {"Content-Length": 99}), 401, "needs a token")
        assert_error(http.ask(ADD, GOOD, {"Authorization": "Bearer secre\xff"}), 401, "wrong")
        assert http.ask(ADD, GOOD, {"Authorization": "bearer secret"}).status == 200
    assert refusals == ["access"] * 6


def test_mutual_tls_and_its_renewal(named, tmp_path):
    access = Access(tmp_path / "cert", tmp_path / "key", tmp_path / "ca")
    first, second = trustme.CA(), trustme.CA()

    def install(authority):
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(access.tls_cert)
        certificate.private_key_pem.write_to_path(access.tls_key)
        authority.cert_pem.write_to_path(access.tls_client_ca)

    def is_served(trusted, issuer):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusted.configure_trust(context)
        if issuer:
            issuer.issue_cert("client").configure_cert(context)
        try:
            return http.ask(ADD, GOOD, tls=context).status == 200
        except (ssl.SSLError, ConnectionError):
            return False

    install(first)
    with http_front(named, access) as http:
        assert is_served(first, first)
        assert not is_served(first, None) and not is_served(first, second)
        with pytest.raises(ConnectionError):
            http.ask("/v2")
        access.tls_key.write_text("half copied")
        assert is_served(first, first)
        install(second)
        assert is_served(second, second)
        assert not is_served(second, first) and not is_served(second, None)


def test_a_stop_finishes_a_request_that_is_still_arriving(named):
    with http_front(named) as http, http.connect() as busy, http.connect() as idle:
        busy.request("POST", ADD, GOOD[:10], {"Content-Length": len(GOOD)})

        def status():
            idle.request("GET", "/v2")
            return answer_of(idle).status

        assert status() == 200
        with ThreadPoolExecutor() as pool:
            stopped = pool.submit(named.on_loop, http.front.stop(60))
            assert eventually(lambda: status() == 503)
            with pytest.raises(ConnectionRefusedError):
                http.ask("/v2")
            assert not stopped.done()
            busy.send(GOOD[10:])
            assert answer_of(busy).status == 200
            stopped.result()
