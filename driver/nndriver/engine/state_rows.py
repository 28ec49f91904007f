"""The variables of several streams, as the rows of one batched model's variables."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from nndriver.backend.contract import RowPlaces
from nndriver.compiler.context import RunContext
from nndriver.compiler.executable import Executable
from nndriver.engine.batch_sizes import by_row
from nndriver.engine.state import StreamState
from nndriver.forking import new_lock
from nndriver.model.types import Array


class Step(Protocol):
    """As in a `Request`."""

    inputs: Any
    output_places: Sequence[Array]


class StateRows:
    """A stream's variables are copied in when it joins and out when it leaves, and not between.

    Its streams keep this alive. It keeps no stream, and no model.
    """

    def __init__(
        self, batched: Executable, size: int, inputs: Sequence[Array], client: Hashable
    ) -> None:
        """`inputs` are those of any one step. A run on them with every row idle makes the rows."""
        self.size = size
        self._state, self._lock = StreamState(client), new_lock()
        """The lock is taken before a stream's own."""
        self._streams = weakref.WeakSet[StreamState]()
        self._initial = batched.initial_variables
        self._names = batched.model.variables.read
        self._inputs = [np.repeat(each, size, axis=0) for each in inputs]
        self._is_active = np.zeros(size, np.int32)
        self._state.step(batched, [*self._inputs, self._is_active], RunContext(), None, True)

    @property
    def streams(self) -> int:
        return len(self._streams)

    @property
    def vacancies(self) -> int:
        return 0 if self._state.has_ended else self.size - self.streams

    def admit(self, stream: StreamState, single: Executable) -> None:
        """There must be a vacancy. After an error, the stream is as it was."""
        with self._lock:
            row = min({*range(self.size)}.difference(each.row for each in self._streams))
            with stream.moving_out(single, self) as values:
                for name, value in values.items():
                    self._state.write_part(name, self._initial, row * len(value), value)
                stream.row = row
                self._streams.add(stream)

    def evict(self, stream: StreamState, is_wanted: Callable[[str], bool] = lambda _: True) -> None:
        with self._lock:
            if stream.rows is not self:
                return
            row = stream.row
            try:
                values = {name: self._row_of(name, row) for name in filter(is_wanted, self._names)}
            except Exception:  # Its next step says that the stream has ended.
                stream.move_in({}, lost=self._names)
            else:
                stream.move_in(values)
            self._streams.remove(stream)

    def evict_all(self) -> None:
        with self._lock:
            streams = [*self._streams]
        for stream in streams:
            self.evict(stream)

    def step(
        self, batched: Executable, steps: Mapping[StreamState, Step], context: RunContext
    ) -> dict[StreamState, list[Array]]:
        """The outputs of each stream that is still here. If one step is refused, all are."""
        with self._lock:
            rows = {each: each.row for each in steps if each.rows is self}
            if not rows:
                return {}
            # Idle rows get the first step's inputs, so that no stale index can fail the run.
            given, is_active = [steps[next(iter(rows))].inputs] * self.size, [0] * self.size
            places = {}
            for stream, row in rows.items():
                step = steps[stream]
                given[row], is_active[row], places[row] = step.inputs, 1, step.output_places
            for array, parts in zip(self._inputs, zip(*given, strict=True), strict=True):
                np.concatenate(parts, out=array)
            self._is_active[:] = is_active
            inputs = [*self._inputs, self._is_active]
            outputs = self._state.step(
                batched, inputs, context, None, True, self._by_output(places)
            )
        split = by_row(outputs, self.size)
        return {stream: split[row] for stream, row in rows.items()}

    def _by_output(self, places: Mapping[int, Sequence[Array]]) -> list[RowPlaces]:
        """None at all, unless every step has places."""
        if not all(places.values()):
            return []
        idle = [None] * len(next(iter(places.values())))
        return [*zip(*[places.get(row, idle) for row in range(self.size)], strict=True)]

    def _row_of(self, name: str, row: int) -> Array:
        length = len(self._initial[name]) // self.size
        return self._state.read_part(name, row * length, length)
