"""What becomes of a script's delegates: nndriver's backends take their place."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import PurePath

from nndriver.formats.tflite.reader import TfliteFile
from nndriver.transport.address import DEFAULT_ADDRESS

_OWN_LIBRARY = "libnndriver_delegate.so"
_COMPILED_OPERATORS = {
    "custom:edgetpu-custom-op": "an Edge TPU",
    "custom:ethos-u": "an Arm Ethos-U",
    "custom:DISPATCH_OP": "a vendor's NPU",
}
"""Custom operators in which an accelerator's compiler leaves its machine code."""


class Delegate:
    """Records a request for a delegate. The library is never loaded, and need not exist."""

    def __init__(
        self, library: str | os.PathLike[str], options: Mapping[str, object] | None = None
    ) -> None:
        self.library, self.options = os.fspath(library), dict(options or {})


def load_delegate(
    library: str | os.PathLike[str], options: Mapping[str, object] | None = None
) -> Delegate:
    """For `Interpreter`'s `experimental_delegates`, which warns that it goes unused."""
    return Delegate(library, options)


def server_of(delegates: Iterable[object]) -> str | None:
    """The service that nndriver's own delegate would use. It warns of every other delegate."""
    server = None
    for each in delegates:
        if isinstance(each, Delegate) and PurePath(each.library).name == _OWN_LIBRARY:
            named = each.options.get("server") or os.environ.get("NNDRIVER_SERVER")
            server = str(named or DEFAULT_ADDRESS)
        else:
            name = f" such as {each.library}" if isinstance(each, Delegate) else ""
            message = f"nndriver chooses its own backends, and ignores delegates{name}"
            warnings.warn(message, stacklevel=3)
    return server


def foreign_hardware(file: TfliteFile) -> str | None:
    """The accelerator that the file was compiled for, if any."""
    names = file.operator_names()
    return next((each for name, each in _COMPILED_OPERATORS.items() if name in names), None)
