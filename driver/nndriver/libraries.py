"""Finds the C libraries, which are built when the package is installed. See docs/native.md."""

from pathlib import Path

from nndriver.errors import DriverError, ErrorStatus

_FOLDER = Path(__file__).absolute().with_name("lib")
COPY_LIBRARY = _FOLDER / "libnndriver_copy.so"
"""It only saves time, so nothing fails without it."""


def delegate_path() -> str:
    """The LiteRT external delegate, for `load_delegate`."""
    return _find("libnndriver_delegate.so")


def nnapi_path() -> str:
    """libneuralnetworks.so, which has Android's C API."""
    return _find("libneuralnetworks.so")


def _find(name: str) -> str:
    if not (path := _FOLDER / name).is_file():
        raise DriverError(
            ErrorStatus.DEVICE_UNAVAILABLE,
            f"{name} was not built. Get a C compiler (apt install gcc libc6-dev), and install "
            "nndriver again with pip's --force-reinstall --no-cache-dir. In a checkout, run "
            "`make native`",
        )
    return str(path)
