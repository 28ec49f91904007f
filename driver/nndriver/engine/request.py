"""The one form that a run takes, whichever way it came."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from nndriver.backend.residency import Room
from nndriver.budget import Charge
from nndriver.compiler.context import RunContext
from nndriver.engine.model import LoadedModel
from nndriver.engine.state import StreamState
from nndriver.errors import DriverError
from nndriver.interface import Priority, Timing
from nndriver.model.types import Array


@dataclass(slots=True, weakref_slot=True, eq=False)
class Request(RunContext):
    """All that one run needs, and afterwards its result. It is submitted once."""

    model: LoadedModel
    inputs: Any
    """As the caller gave them. Admission replaces them with checked arrays."""
    done: Callable[["Request"], None] | None = None
    """Called once, on any thread. It must not raise, or wait for another request."""
    client: Hashable = None
    """Clients take turns. None is the program that the driver runs in."""
    priority: int = Priority.MEDIUM
    """Ranks only the requests of one client."""
    shared_inputs: Collection[int] = ()
    """The positions of the inputs that another process can change during the run."""
    state: StreamState | None = None
    """Without it, variables start from their initial values."""
    sequence: Hashable = None
    """Requests with the same sequence, such as those of a stream, run one at a time."""
    output_sizes: Any = None
    """The caller's room for each output, in bytes."""
    output_room: Room | None = None
    """Where on the device outputs should be written."""
    output_places: Sequence[Array] = ()
    """Where the caller will copy the outputs. A batch may write one there and return that array."""
    caller_spins: bool = False
    """It polls for the answer, and so need not be woken."""
    message_bytes: int = 0
    """The memory that a front end holds for this request."""
    model_name: str | None = ""
    """For metrics. None leaves it out of them, and out of dumps."""
    read_inputs: Callable[[], Any] | None = None
    """Gives `inputs` at admission, where they are copies of memory that changes between runs."""
    rows: int = 1
    """Above 1, the inputs and outputs are those of so many runs, joined along the first axis.

    Such a request has no state, and is for `submit` and not for `run`.
    """

    # The engine fills in the rest.
    arrival_ns: int = 0
    start_ns: int = 0
    end_ns: int = 0
    """Of its run. As `batch_size`, the end is set on only one request of each."""
    parts: Sequence["Request"] = ()
    """The request of each of its `rows`."""
    is_refused: bool = False
    """By admission, so it never waited."""
    is_usual: bool = False
    """The inputs have the types and shapes that the model was compiled for."""
    is_batchable: bool = False
    batch_size: int = 0
    """Set on one request of each run: how many requests that run had."""
    charge: Charge | None = None
    outputs: Any = None
    timing: Timing | None = None
    error: DriverError | None = None

    @property
    def most_rows(self) -> int:
        """How many requests its run could have, steps apart."""
        batches = self.model.batches
        return batches.largest if batches and self.is_batchable else 1

    @property
    def is_batchable_step(self) -> bool:
        state, model = self.state, self.model
        if state is None or model.steps is None or not self.is_usual:
            return False
        is_plain = self.output_sizes is None and self.stopwatch is None
        return is_plain and state.may_join_batch(model.executable)

    @property
    def has_row(self) -> bool:
        """It is a step whose stream is already part of a batch."""
        return self.state is not None and self.state.rows is not None and self.is_batchable_step

    def result(self) -> list[Any]:
        """The outputs of a request that is done, or its error."""
        if self.error is None:
            return self.outputs  # type: ignore[no-any-return]
        try:
            raise self.error
        finally:
            self.error = None  # Its traceback refers to this request, which would be a cycle.
