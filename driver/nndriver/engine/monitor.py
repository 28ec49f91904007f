"""How the engine tells a supervisor what it is doing with a model."""

from contextlib import AbstractContextManager
from typing import Protocol

from nndriver.backend.context import RunLimits
from nndriver.errors import DriverError


class Monitor(Protocol):
    """One for each model, so that a crash or a hang can be traced to it."""

    def begin(self, run: RunLimits) -> None: ...

    def end(self, run: RunLimits, error: DriverError | None) -> None: ...

    def compiling(self, run: RunLimits | None = None) -> AbstractContextManager[None]:
        """Around a compilation, whose time does not count towards the run that needs it."""
