"""What every reader and writer of a user's files needs: its library, and errors in plain words."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nndriver.errors import DriverError, invalid


@contextmanager
def media_extra(job: str) -> Iterator[None]:
    """Goes around the import of a library that only the extra `media` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = "pip install 'nndriver[media]'"
        raise MissingLibrary(f"{job} needs {error.name}. Install it with: {advice}") from None


class MissingLibrary(DriverError):
    """It ends a command, where another failure would only skip one file."""

    def __init__(self, message: str) -> None:
        super().__init__(invalid(message).status, message)


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except DriverError:
        raise
    except Exception as error:  # Decoders raise errors of every type for a damaged file.
        raise invalid(f"cannot read it: {_reason(error)}") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise invalid(f"{path}: cannot write it: {_reason(error)}") from None


def _reason(error: Exception) -> object:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
