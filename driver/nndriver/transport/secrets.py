"""Where tokens and keys come from."""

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
