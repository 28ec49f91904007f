"""The state rule of every object that is built by many calls, and then finished."""

from collections.abc import Hashable

from nndriver.budget import OBJECT_BYTES, Account, Charge
from nndriver.ndk_rules.results import require_state


class Builder:
    """It is open, then closed while it is being finished, and then finished or failed."""

    def __init__(self, noun: str, client: Hashable) -> None:
        self._noun, self._is_open, self._is_finished = noun, True, False
        self._client = client
        self._charge = Charge(OBJECT_BYTES, f"the {noun}", Account(client=client))

    def check_open(self) -> None:
        state = "is finished" if self._is_finished else "has not been able to finish"
        require_state(self._is_open, f"the {self._noun} {state}")

    def check_finished(self) -> None:
        require_state(self._is_finished, f"the {self._noun} is not finished")

    def close(self) -> None:
        """If `finish` does not follow, it stays unusable, as on Android."""
        self.check_open()
        self._is_open = False

    def finish(self) -> None:
        self._is_open, self._is_finished = False, True

    def _count(self, size: int) -> None:
        """Towards the client's memory, until this is freed."""
        self._charge.add(size, f"the {self._noun}")
