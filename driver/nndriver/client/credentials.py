"""What a client shows and whom it trusts, and why a service would not have it."""

import os
import re
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import grpc

from nndriver.errors import DriverError, ErrorStatus, invalid, require
from nndriver.transport.address import Address
from nndriver.transport.secrets import TOKEN_VARIABLE, check_certificates, read_secret

FilePath = str | os.PathLike[str]

_SOCKET_HOST = "localhost"
"""The name that a certificate must have for a Unix socket."""
_LOOK_SECONDS = 2
_SECOND_LOOK_SECONDS = 0.1
_HOST_MISMATCHES = (62, 64)  # OpenSSL's codes, for a name and for an IP address.
_HTTP2_SETTINGS = 4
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

    def check_handshake(self) -> None:
        """After a failure to connect. Raises if no wait would end it.

        gRPC gives every such failure one code, so this makes a connection of its own to see.
        """
        with suppress(OSError):
            if cause := self._tls_fault() if self._tls else self._clear_text_fault():
                raise invalid(f"the TLS handshake with {self._address} failed: {cause}") from None

    def check_permission(self) -> None:
        """After a failure to connect. Raises if this user may not open the Unix socket."""
        if not self._is_denied():
            return
        time.sleep(_SECOND_LOOK_SECONDS)  # A socket is private for a moment after it is made.
        if self._is_denied():
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE,
                f"cannot open {self._address}: permission denied; this user needs access to its "
                "folder, and to the socket, which serve --socket-group or --socket-mode gives",
            ) from None

    def _is_denied(self) -> bool:
        try:
            if self._address.socket_path:
                self._open_socket().close()
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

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
        self._roots = roots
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

    def _clear_text_fault(self) -> str | None:
        with self._open_socket() as plain, self._trusting_context().wrap_socket(plain):
            return "it uses TLS; give tls=True, tls_ca or NNDRIVER_TLS_CA"

    def _tls_fault(self) -> str | None:
        context, host = self._trusting_context(), self._address.endpoint[0] or _SOCKET_HOST
        context.load_verify_locations(cadata=self._roots.decode("ascii", errors="ignore"))
        context.verify_mode, context.check_hostname = ssl.CERT_REQUIRED, True
        context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST  # No stricter than gRPC.
        try:
            with self._open_socket() as plain:
                link = context.wrap_socket(plain, server_hostname=host)
        except ssl.SSLCertVerificationError as error:
            if error.verify_code in _HOST_MISMATCHES:
                return f"its certificate is for another host name ({error.verify_message})"
            advice = "see tls_ca or NNDRIVER_TLS_CA"
            return f"its certificate is not trusted; {advice} ({error.verify_message})"
        except (ssl.SSLError, ConnectionResetError) as error:
            with self._open_socket() as plain:
                if _answers_greeting(plain):
                    return "it does not use TLS"
            is_alert = type(error) is ssl.SSLError  # A forwarded port with no service just closes.
            return f"the two sides do not agree ({error})" if is_alert else None
        with link:
            if _answers_greeting(link):
                return None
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
        if code := link.connect_ex(str(address.socket_path)):
            link.close()
            raise OSError(code, os.strerror(code))
        return link


def _answers_greeting(link: socket.socket) -> bool:
    """Whether an HTTP/2 server is there. Silence raises, since it proves nothing."""
    try:
        link.sendall(_HTTP2_GREETING)
        return link.recv(9)[3:4] == bytes([_HTTP2_SETTINGS])
    except (ConnectionError, ssl.SSLError):
        return False


def _path(given: FilePath, name: str) -> Path:
    require(
        isinstance(given, str | os.PathLike) and "-----BEGIN" not in str(given),
        f"{name} must be the path of a PEM file",
    )
    return Path(given)
