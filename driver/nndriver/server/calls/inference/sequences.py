"""Triton's sequences: requests with one `sequence_id`, which carry a model's variables along."""

import time
from collections import Counter
from collections.abc import Hashable

from nndriver import limits
from nndriver.budget import OBJECT_BYTES, Account, Charge
from nndriver.engine.state import StreamState
from nndriver.errors import DriverError, ErrorStatus, invalid, require
from nndriver.server.calls.inference import parameters
from nndriver.server.models.named import NamedModel

MAX_SEQUENCES = 2**16
"""Of all clients together."""
_MAX_ID_LENGTH = 1024


class OpenSequence:
    """One that has started, and has neither ended nor expired."""

    def __init__(self, client: Hashable) -> None:
        self.client = client
        """The one that started it. Every step queues as this client's, which keeps their order."""
        self.state = StreamState(client)
        self.last_use = time.monotonic()
        self._charge = Charge(2 * OBJECT_BYTES, "a sequence", Account(client=client))


class Sequences:
    """Used on the event loop. As in Triton, all clients of a model share the identifiers."""

    def __init__(self) -> None:
        self._open: dict[Hashable, OpenSequence] = {}
        self._counts = Counter[Hashable]()

    def __len__(self) -> int:
        return len(self._open)

    def step(
        self, model: NamedModel, given: parameters.Parameters, client: Hashable
    ) -> OpenSequence | None:
        """The sequence of a request with these parameters, which it may start or end."""
        identifier = _identifier(given)
        starts, ends = (parameters.flag(given, key) for key in ("sequence_start", "sequence_end"))
        if not identifier:
            require(
                not (starts or ends),
                f"inference request to model {model.name!r} must specify a non-zero or non-empty "
                "correlation ID",
            )
            return None
        # With the content's key, one file's variables never reach the file that replaces it.
        key = model.name, model.version, model.cached.key, identifier
        if starts:
            self._close(key)
            self._start(key, client)
        elif key not in self._open:
            raise invalid(
                f"inference request for sequence {identifier} to model {model.name!r} must specify "
                "the START flag on the first request of the sequence"
            )
        sequence = self._open[key]
        sequence.last_use = time.monotonic()
        if ends:
            self._close(key)
        return sequence

    def take_expired(self) -> list[object]:
        """Ends those that have been idle too long. Their variables can be slow to free."""
        oldest = time.monotonic() - limits.active.sequence_idle_seconds
        idle = [key for key, each in self._open.items() if each.last_use < oldest]
        return [self._close(key) for key in idle]

    def _start(self, key: Hashable, client: Hashable) -> None:
        held = self._counts[client] + 1
        limits.check("sequences", held, "this client's sequences", transient=True)
        if len(self._open) >= MAX_SEQUENCES:
            message = f"the service already has {MAX_SEQUENCES} sequences"
            raise DriverError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
        self._open[key], self._counts[client] = OpenSequence(client), held

    def _close(self, key: Hashable) -> OpenSequence | None:
        """Steps that are on their way keep its state, and still run."""
        if sequence := self._open.pop(key, None):
            self._counts[sequence.client] -= 1
            if not self._counts[sequence.client]:
                del self._counts[sequence.client]
        return sequence


def _identifier(given: parameters.Parameters) -> int | str:
    """0 and the empty string mean no sequence. Some clients always send one of them."""
    identifier = parameters.value(given, "sequence_id", 0)
    if not isinstance(identifier, str):
        return parameters.amount(given, "sequence_id")
    require(
        len(identifier) <= _MAX_ID_LENGTH, f"a sequence_id may have {_MAX_ID_LENGTH} characters"
    )
    return identifier
