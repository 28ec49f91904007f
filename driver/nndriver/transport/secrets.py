"""Reads and checks the files of tokens, keys and certificates."""

import ssl
from pathlib import Path

from nndriver.errors import invalid, require

TOKEN_VARIABLE = "NNDRIVER_TOKEN"


def read_secret(path: Path, subject: str) -> bytes:
    try:
        # Each new worker reads it again, which a pipe would not allow.
        require(path.is_file() or not path.exists(), f"{subject} must be a regular file")
        return path.read_bytes()
    except OSError as error:
        raise invalid(f"cannot read {subject}: {error.strerror}") from None


def check_certificates(pem: bytes, subject: str) -> None:
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_verify_locations(cadata=pem.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        raise invalid(f"{subject} holds no PEM certificate, or a damaged one") from None
