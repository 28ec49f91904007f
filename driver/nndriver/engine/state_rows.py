"""The variables of several streams, as the rows of one batched model's variables."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from nndriver.compiler.context import RunContext
from nndriver.compiler.executable import Executable
from nndriver.engine.state import StreamState
from nndriver.forking import new_lock
from nndriver.model.types import Array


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
        self._rows = weakref.WeakKeyDictionary[StreamState, int]()
        self._initial = batched.initial_variables
        self._names = batched.model.variables.read
        self._inputs = [np.repeat(each, size, axis=0) for each in inputs]
        self._is_active = np.zeros(size, np.int32)
        self._state.step(batched, [*self._inputs, self._is_active], RunContext(), None, True)

    @property
    def vacancies(self) -> int:
        return 0 if self._state.has_ended else self.size - len(self._rows)

    def admit(self, stream: StreamState, single: Executable) -> None:
        """There must be a vacancy. After an error, the stream is as it was."""
        with self._lock:
            row = min({*range(self.size)}.difference(self._rows.values()))
            with stream.moving_out(single, self) as values:
                for name, value in values.items():
                    self._state.write_part(name, self._initial, row * len(value), value)
                self._rows[stream] = row

    def evict(self, stream: StreamState, is_wanted: Callable[[str], bool] = lambda _: True) -> None:
        with self._lock:
            if stream.rows is not self:
                return
            row = self._rows[stream]
            try:
                values = {name: self._row_of(name, row) for name in filter(is_wanted, self._names)}
            except Exception:  # Its next step says that the stream has ended.
                stream.move_in({}, lost=self._names)
            else:
                stream.move_in(values)
            del self._rows[stream]

    def evict_all(self) -> None:
        with self._lock:
            streams = [*self._rows]
        for stream in streams:
            self.evict(stream)

    def step(
        self, batched: Executable, steps: Mapping[StreamState, Sequence[Array]], context: RunContext
    ) -> dict[StreamState, list[Array]]:
        """The outputs of each stream that is still here. If one step is refused, all are."""
        with self._lock:
            rows = {each: row for each in steps if (row := self._rows.get(each)) is not None}
            if not rows:
                return {}
            self._is_active.fill(0)
            for number, (stream, row) in enumerate(rows.items()):
                self._is_active[row] = 1
                # Idle rows get the first step's inputs, so that no stale index can fail the run.
                for array, given in zip(self._inputs, steps[stream], strict=True):
                    array[row if number else ...] = given[0]
            inputs = [*self._inputs, self._is_active]
            outputs = self._state.step(batched, inputs, context, None, True)
        by_row = [x.reshape(self.size, len(x) // self.size, *x.shape[1:]) for x in outputs]
        return {stream: [each[row] for each in by_row] for stream, row in rows.items()}

    def _row_of(self, name: str, row: int) -> Array:
        length = len(self._initial[name]) // self.size
        return self._state.read_part(name, row * length, length)
