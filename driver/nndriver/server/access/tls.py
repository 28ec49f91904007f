"""A service's certificate, and those that it asks of its clients."""

import base64
import codecs
import logging
import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

import grpc

from nndriver.errors import DriverError, invalid, require
from nndriver.server.access.tokens import Access
from nndriver.transport.secrets import check_certificates, read_secret

# The identifiers, in DER, of RSA, P-256 and P-384. Python's gRPC clients take no other kind.
_KEY_KINDS = [
    bytes.fromhex(each)
    for each in ("06092a864886f70d010101", "06082a8648ce3d030107", "06052b81040022")
]

_log = logging.getLogger(__name__)


def credentials(access: Access) -> grpc.ServerCredentials | None:
    """None for clear text. Each new connection gets the files as they are by then."""
    if not _has_tls(access):
        return None
    reloader = _CertificateReloader(access)

    def configuration(pems: _Pems) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(pems.key, pems.chain)], pems.client_ca)

    return grpc.dynamic_ssl_server_credentials(
        configuration(reloader.pems),
        lambda: configuration(reloader.pems) if reloader.reload() else None,  # type: ignore[arg-type,return-value]
        require_client_authentication=access.tls_client_ca is not None,
    )


def server_context(access: Access) -> ssl.SSLContext | None:
    """As `credentials`, for a server of asyncio."""
    if not _has_tls(access):
        return None
    reloader = _CertificateReloader(access)

    def use_latest(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        reloader.reload()
        connection.context = reloader.context

    # OpenSSL calls it early in each handshake, whether or not the client names a server.
    reloader.context.sni_callback = use_latest
    return reloader.context


def _has_tls(access: Access) -> bool:
    return bool(access.tls_cert or access.tls_key or access.tls_client_ca)


class _Pems(NamedTuple):
    chain: bytes
    key: bytes
    client_ca: bytes | None


class _CertificateReloader:
    """Rereads the TLS files for each connection, so that renewing them needs no restart."""

    def __init__(self, access: Access) -> None:
        if access.tls_cert is None or access.tls_key is None:
            raise invalid("TLS needs both --tls-cert and --tls-key")
        self._cert, self._key, self._ca = access.tls_cert, access.tls_key, access.tls_client_ca
        self._seen, self._fault = self._read(), ""
        self.pems, self.context = self._seen, self._checked(self._seen)
        """Of the last files that were valid."""

    def reload(self) -> bool:
        """Whether the files have changed and are valid, and so have taken over."""
        try:
            if (pems := self._read()) == self._seen:
                return False
            self._seen = pems
            self.context, self.pems, self._fault = self._checked(pems), pems, ""
        except DriverError as error:
            if error.message != self._fault:
                _log.warning("%s; the earlier TLS files stay in use", error.message)
            self._fault = error.message
            return False
        _log.info("renewed the TLS files")
        return True

    def _read(self) -> _Pems:
        def pem(path: Path, option: str) -> bytes:
            return read_secret(path, f"{option} {path}").removeprefix(codecs.BOM_UTF8)

        ca = pem(self._ca, "--tls-client-ca") if self._ca else None
        return _Pems(pem(self._cert, "--tls-cert"), pem(self._key, "--tls-key"), ca)

    def _checked(self, pems: _Pems) -> ssl.SSLContext:
        """Names what is wrong with the files. gRPC would say only that it cannot listen."""

        def refuse_password() -> NoReturn:
            raise invalid(f"--tls-key {self._key} is encrypted: decrypt it with openssl pkey")

        check_certificates(pems.chain, f"--tls-cert {self._cert}")
        first = pems.chain.partition(b"BEGIN CERTIFICATE-----")[2].partition(b"-----")[0]
        require(
            any(kind in base64.b64decode(first) for kind in _KEY_KINDS),
            f"--tls-cert {self._cert} must be for a key of RSA, P-256 or P-384",
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # A resumed session would skip the check against renewed authorities.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        if pems.client_ca is not None:
            check_certificates(pems.client_ca, f"--tls-client-ca {self._ca}")
            context.load_verify_locations(cadata=pems.client_ca.decode("ascii", errors="ignore"))
            context.verify_mode = ssl.CERT_REQUIRED
        require(b"PRIVATE KEY-----" in pems.key, f"--tls-key {self._key} holds no PEM private key")
        try:
            context.load_cert_chain(self._cert, self._key, refuse_password)
        except OSError as error:
            reason = getattr(error, "reason", None) or "the key is damaged"
            if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                reason = "it is not the key of the first certificate"
            raise invalid(
                f"--tls-key {self._key} cannot go with --tls-cert {self._cert}: {reason}"
            ) from None
        return context
