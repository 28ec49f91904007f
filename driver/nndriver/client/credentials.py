"""What a client shows and whom it trusts, and why a service would not have it."""

import os
import re
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import grpc

from nndriver.errors import invalid, require
from nndriver.transport.address import Address
from nndriver.transport.secrets import TOKEN_VARIABLE, check_certificates, read_secret

FilePath = str | os.PathLike[str]

_SOCKET_HOST = "localhost"
"""The name that a certificate must have for a Unix socket."""
_LOOK_SECONDS = 2
_HANDSHAKE_FAULTS = {
    "WRONG_VERSION_NUMBER": "it does not use TLS",
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted; see tls_ca or NNDRIVER_TLS_CA",
    "Hostname Verification|not in peer certificate": "its certificate is for another host name",
    "SSL_ERROR_SSL|security handshaker": "the two sides do not agree",
}
_HANG_UP = re.compile("closed|reset|broken pipe", re.IGNORECASE)
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000")


class Credentials:
    def __init__(
        self,
        address: Address,
        token: str | None,
        tls: bool | None,
        ca: FilePath | None,
        cert: FilePath | None,
        key: FilePath | None,
    ) -> None:
        """What is None comes from the environment."""
        self._address = address
        if tls is not None and not tls:
            require(not (ca or cert or key), "tls=False cannot go with tls_ca, tls_cert or tls_key")
        else:
            ca, cert, key = (
                os.environ.get(f"NNDRIVER_TLS_{name}") if given is None else given
                for name, given in (("CA", ca), ("CERT", cert), ("KEY", key))
            )
        require(bool(cert) == bool(key), "a client's certificate needs both tls_cert and tls_key")
        self._identity = (_path(cert, "tls_cert"), _path(key, "tls_key")) if cert and key else None
        self._tls = self._read(ca) if tls or ca or cert else None
        self.metadata = self._authorization(token)

    def channel(self, options: Sequence[tuple[str, object]]) -> grpc.Channel:
        if self._tls is None:
            return grpc.insecure_channel(str(self._address), options)
        if self._address.socket_path:
            options = [*options, ("grpc.default_authority", _SOCKET_HOST)]
        return grpc.secure_channel(str(self._address), self._tls, options)

    def check_handshake(self, failure: str) -> None:
        """Raises if no wait would end this failure to connect."""
        causes = (why for sign, why in _HANDSHAKE_FAULTS.items() if re.search(sign, failure))
        if cause := next(causes, None):
            cause += f" ({failure.rpartition('last error: ')[2]})"
        elif _HANG_UP.search(failure):
            cause = self._why_it_hangs_up()
        if cause:
            raise invalid(f"the TLS handshake with {self._address} failed: {cause}") from None

    def _authorization(self, token: str | None) -> tuple[tuple[str, str], ...]:
        source = TOKEN_VARIABLE if token is None else "the token"
        token = os.environ.get(TOKEN_VARIABLE, "") if token is None else token
        require(isinstance(token, str), "the token must be a str")
        if not (token := token.strip()):
            return ()
        require(re.fullmatch("[ -~]+", token), f"{source} must be one line of printable ASCII")
        require(
            self._tls is not None or self._address.is_local,
            f"{source} would travel to {self._address} in clear text; "
            "give tls=True, tls_ca or NNDRIVER_TLS_CA",
        )
        return (("authorization", f"Bearer {token}"),)

    def _read(self, ca: FilePath | None) -> grpc.ChannelCredentials:
        """It checks the files, of which gRPC would say only that it cannot connect."""
        if ca:
            roots = read_secret(_path(ca, "tls_ca"), f"tls_ca {ca}")
            check_certificates(roots, f"tls_ca {ca}")
        else:  # gRPC's own default is a list that it brings along.
            bundle = ssl.get_default_verify_paths().cafile
            if bundle is None:
                raise invalid("this system has no bundle of root certificates; give tls_ca")
            roots = read_secret(Path(bundle), f"the system's root certificates, {bundle}")
        if self._identity is None:
            return grpc.ssl_channel_credentials(roots)
        cert, key = self._identity
        pems = read_secret(key, f"tls_key {key}"), read_secret(cert, f"tls_cert {cert}")
        try:
            self._trusting_context()
        except OSError:
            raise invalid(f"{cert} and {key} are not a PEM certificate and its key") from None
        return grpc.ssl_channel_credentials(roots, *pems)

    def _trusting_context(self) -> ssl.SSLContext:
        """Only to look at a service. Nothing secret is sent with it."""

        def refuse_password() -> NoReturn:
            raise invalid("tls_key is encrypted: decrypt it with openssl pkey")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        if self._identity:
            context.load_cert_chain(*self._identity, refuse_password)
        return context

    def _why_it_hangs_up(self) -> str | None:
        """gRPC says the same of a forwarded port whose service is not yet up, so look again."""
        try:
            with self._open_socket() as plain:
                link = self._trusting_context().wrap_socket(plain)
        except OSError:
            return None
        with link:
            if self._tls is None:
                return "it uses TLS; give tls=True, tls_ca or NNDRIVER_TLS_CA"
            try:
                link.sendall(_HTTP2_GREETING)
                if link.recv(1):
                    return None
            except TimeoutError:
                return None
            except OSError:
                pass
        if self._identity:
            return f"it does not accept the certificate {self._identity[0]}"
        return (
            "it wants a client's certificate; "
            "give tls_cert and tls_key, or NNDRIVER_TLS_CERT and NNDRIVER_TLS_KEY"
        )

    def _open_socket(self) -> socket.socket:
        address = self._address
        if address.socket_path is None:
            return socket.create_connection(address.endpoint, _LOOK_SECONDS)
        link = socket.socket(socket.AF_UNIX)
        link.settimeout(_LOOK_SECONDS)
        link.connect_ex(str(address.socket_path))  # A failure shows in the handshake.
        return link


def _path(given: FilePath, name: str) -> Path:
    require(
        isinstance(given, str | os.PathLike) and "-----BEGIN" not in str(given),
        f"{name} must be the path of a PEM file",
    )
    return Path(given)
