"""The variables that one stream carries from run to run."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, ref

import numpy as np

from nndriver.backend.contract import DeviceTensor, RowPlaces
from nndriver.backend.residency import Resident, device_tensor, on_host, stays_on_device
from nndriver.budget import Account, Charge
from nndriver.compiler.context import RunContext
from nndriver.compiler.executable import Executable, variable_inputs
from nndriver.compiler.program import BoundReplay, Replay
from nndriver.engine.outputs import check_room
from nndriver.errors import DriverError, ErrorStatus, OverLimit, invalid, require
from nndriver.forking import new_lock
from nndriver.model.subgraph import VARIABLE_TENSOR_PREFIX
from nndriver.model.types import Array, Shape, shape_text

STEPS_BEFORE_BATCHING = 4
_MOST_STEPS_PUT_OFF = 1024
_SUBJECT = "the variables of a stream"
_NONE = frozenset[str]()


class Rows(Protocol):
    """Holds some of the variables of several streams, while their steps are batched."""

    @property
    def streams(self) -> int: ...

    def evict(self, stream: "StreamState", is_wanted: Callable[[str], bool] = ...) -> None:
        """Gives the stream its variables back through `move_in`, or only those that it wants."""


class _BoundStep(NamedTuple):
    """A model's step on a stream's own tensors, for as long as those stay the same."""

    replay: Replay
    run: BoundReplay
    read: list[str]
    written: list[str]
    """Both name the variables on the host, which travel after the inputs and the outputs."""
    overwritten: frozenset[str]


class StreamState:
    """Values by name. A variable that is absent has its model's initial value.

    A large one lies on the device. If a run's last workload writes it, that updates it in place.
    Otherwise a later step could still fail, so the new value goes to a spare, and the two swap.
    Once a step has left every tensor where it was, later ones do no work for each of them.
    """

    def __init__(self, client: Hashable = None) -> None:
        self._values: dict[str, Resident] = {}
        self._spares: dict[str, DeviceTensor] = {}
        self._bound = WeakKeyDictionary[Executable, _BoundStep]()
        self._undefined = _NONE
        """The variables that a run has begun to overwrite, and has not finished."""
        self._uses_device = False
        self._lock = new_lock()
        self._account = Account(client=client)
        self._host_charge = Charge(account=self._account)
        self.rows: Rows | None = None
        """Where the variables of its latest model are, if they are not here."""
        self.row = 0
        """Which of the `rows` is its own."""
        self._latest_model: ref[Executable] | None = None
        self._steps_of_model = 0
        self._steps_before_batching = STEPS_BEFORE_BATCHING

    @property
    def has_ended(self) -> bool:
        return bool(self._undefined)

    def may_join_batch(self, executable: Executable) -> bool:
        """Joining and leaving copy the variables, so it must first have settled on this model."""
        is_settled = self.rows is not None or self._steps_of_model >= self._steps_before_batching
        return is_settled and self._latest_model is ref(executable)

    def put_off_batching(self) -> None:
        """For twice as long as the last time, so that copies cannot outweigh what batches save."""
        self._steps_of_model = 0
        self._steps_before_batching = min(2 * self._steps_before_batching, _MOST_STEPS_PUT_OFF)

    def step(
        self,
        executable: Executable,
        inputs: Sequence[Array | None],
        context: RunContext,
        output_sizes: Sequence[int] | None = None,
        is_usual: bool = False,
        places: Sequence[RowPlaces] = (),
    ) -> list[Any]:
        """Runs the model from these variables. A run that is refused leaves them as they were.

        `is_usual` says that the inputs are as the executable's `usual_inputs`. For a batched
        model, `places` are as in `Workload.writes_rows`.
        """
        if rows := self.rows:  # No batch takes them again while the stream has a step running.
            rows.evict(self)
        with self._lock:
            self._check_defined()
            if self._latest_model is not ref(executable):
                self._latest_model, self._steps_of_model = ref(executable), 0
            self._steps_of_model += 1
            is_plain = is_usual and output_sizes is None and context.stopwatch is None
            bound = self._bound.get(executable) if is_plain else None
            try:
                if bound and bound.replay is executable.runner.replay:
                    return self._run_bound(bound, inputs, context, places)
                return self._run(executable, inputs, context, output_sizes, is_plain)
            except DriverError as error:
                if isinstance(error, OverLimit) or error.status is ErrorStatus.INVALID_ARGUMENT:
                    self._undefined = _NONE  # A workload refuses a run before it overwrites any.
                raise

    def reset(self, keep_resources: bool) -> None:
        def stays(name: str) -> bool:
            return keep_resources and not name.startswith(VARIABLE_TENSOR_PREFIX)

        while True:  # A batch may take the variables again before the lock is held.
            if rows := self.rows:
                rows.evict(self, stays)
            with self._lock:
                if self.rows is None:
                    self._values = {name: x for name, x in self._values.items() if stays(name)}
                    self._undefined = frozenset(filter(stays, self._undefined))
                    self._bound.clear()
                    self._steps_before_batching = STEPS_BEFORE_BATCHING
                    return

    @contextmanager
    def moving_out(self, executable: Executable, rows: Rows) -> Iterator[dict[str, Array]]:
        """The model's variables, which are `rows`' once the block has ended without an error."""
        with self._lock:
            self._check_defined()
            initial, names = executable.initial_variables, executable.model.variables.read
            values = {name: on_host(self._values.get(name, initial[name])) for name in names}
            is_usual = all(_is_alike(initial[name], each) for name, each in values.items())
            require(is_usual, "a variable does not have its initial shape")
            # They go on counting, so that there is room for them when they come back.
            self._charge_host(self._values | values)
            yield values
            self.rows = rows
            self._values = {name: x for name, x in self._values.items() if name not in values}
            self._spares.clear()
            self._bound.clear()

    def move_in(self, values: Mapping[str, Array], lost: Collection[str] = ()) -> None:
        with self._lock:
            self._values, self._undefined = self._values | dict(values), frozenset(lost)
            self.rows = None
            self.put_off_batching()

    def read_part(self, name: str, start: int, length: int) -> Array:
        """A range of the first axis of a variable that has been written."""
        with self._lock:
            self._check_defined()
            held = self._values[name]
            if isinstance(held, DeviceTensor):
                return held.read_part(start, length)
            return held[start : start + length].copy()

    def write_part(self, name: str, initial: Mapping[str, Array], start: int, part: Array) -> None:
        with self._lock:
            held = self._values.get(name, initial[name])
            if isinstance(held, DeviceTensor):
                held.write_part(start, part)
            else:  # The array may be an initial value, which all streams share.
                self._values[name] = whole = held.copy()
                whole[start : start + len(part)] = part

    def _check_defined(self) -> None:
        if self._undefined:
            raise DriverError(
                ErrorStatus.GENERAL_FAILURE,
                "the stream has ended: the device failed, or a run was interrupted, while its "
                "variables were being updated. reset() starts it again",
            )

    def _run_bound(
        self,
        bound: _BoundStep,
        inputs: Sequence[Any],
        context: RunContext,
        places: Sequence[RowPlaces],
    ) -> list[Array]:
        values: dict[str, Any] = self._values
        self._undefined = bound.overwritten
        outputs = bound.run([*inputs, *map(values.__getitem__, bound.read)], context, places)
        count = len(outputs) - len(bound.written)
        values.update(zip(bound.written, outputs[count:], strict=True))  # No interrupt splits it.
        self._undefined = _NONE
        return outputs[:count]

    def _run(
        self,
        executable: Executable,
        inputs: Sequence[Array | None],
        context: RunContext,
        output_sizes: Sequence[int] | None,
        may_bind: bool,
    ) -> list[Array]:
        model, count = executable.model, len(executable.outputs)
        _check_fed_back(executable, self._values)
        before = executable.initial_variables | self._values
        given = [*inputs, *variable_inputs(model, before)]
        self._uses_device |= executable.writes_large_variables
        room = partial(self._room, executable) if self._uses_device else None
        in_place = partial(self._in_place, executable, output_sizes)
        results = executable.runner.run(given, context, room, in_place)
        self._keep(changed := self._accept(executable, output_sizes, results))
        if not all(_is_alike(before.get(name), new) for name, new in changed.items()):
            if self._bound:
                self._bound.clear()
        elif may_bind:
            with suppress(DriverError):  # The step has succeeded, and the next can go this way.
                self._bind(executable)
        return results[:count]

    def _bind(self, executable: Executable) -> None:
        """After a step with the usual inputs that moved no variable, and changed no shape."""
        model, replay = executable.model, executable.runner.replay
        if replay is None or replay.sole_plan is None:
            return
        read, written = model.variables.read, model.variables.written
        values = executable.initial_variables | self._values
        if replay.shapes[len(model.inputs) :] != [values[x].shape for x in read]:
            return
        tensors = {name: x for name, x in values.items() if isinstance(x, DeviceTensor)}
        inputs = [None] * len(model.inputs) + [*map(tensors.get, read)]
        targets = [None] * len(model.outputs) + [*map(tensors.get, written)]
        if run := replay.bound(model.main, inputs, targets):
            self._values |= {name: values[name] for name in read}
            on_host = ([x for x in names if x not in tensors] for names in (read, written))
            overwritten = frozenset(tensors).intersection(written)
            self._bound[executable] = _BoundStep(
                replay, run, next(on_host), next(on_host), overwritten
            )

    def _room(self, executable: Executable, position: int, shape: Shape) -> DeviceTensor | None:
        """For an output that is a large variable, a tensor other than the one that it has."""
        model, number = executable.model, position - len(executable.outputs)
        dtype = model.main.operands[model.main.outputs[position]].type.dtype
        if number < 0 or not stays_on_device(dtype, shape):
            return None
        spare = self._spares.get(model.variables.written[number])
        if spare is not None and (spare.dtype, spare.shape) == (dtype, shape):
            return spare
        charge = Charge(math.prod(shape) * dtype.itemsize, _SUBJECT, self._account)
        tensor = device_tensor(executable.backends_in_use(), dtype, shape)
        if tensor is not None:
            charge.tie_to(tensor)
        return tensor

    def _in_place(
        self,
        executable: Executable,
        output_sizes: Sequence[int] | None,
        outputs: Sequence[Resident],
        coming: Collection[int],
    ) -> dict[int, DeviceTensor | None]:
        """The targets of the last workload. Whatever could refuse its results does so now."""
        names = dict(enumerate(executable.model.variables.written, len(executable.outputs)))
        overwritten = {
            position: held
            for position in names.keys() & coming
            if isinstance(held := self._values.get(names[position]), DeviceTensor)
            and (held.dtype, held.shape) == (outputs[position].dtype, outputs[position].shape)
        }
        targets = {
            at: overwritten.get(at) or self._room(executable, at, outputs[at].shape)
            for at in coming
        }
        foreseen = [targets.get(position) or each for position, each in enumerate(outputs)]
        self._accept(executable, output_sizes, foreseen)
        self._undefined = frozenset(names[position] for position in overwritten)
        return targets

    def _accept(
        self, executable: Executable, output_sizes: Sequence[int] | None, results: Sequence[Any]
    ) -> dict[str, Resident]:
        """The new values among the results, if there is room for everything."""
        count = len(executable.outputs)
        if output_sizes is not None:
            check_room(results[:count], output_sizes)
        changed = dict(zip(executable.model.variables.written, results[count:], strict=True))
        self._charge_host(self._values | changed)
        return changed

    def _charge_host(self, values: Mapping[str, Resident]) -> None:
        size = sum(each.nbytes for each in values.values() if not isinstance(each, DeviceTensor))
        self._host_charge.resize(size, _SUBJECT)

    def _keep(self, changed: Mapping[str, Resident]) -> None:
        values, spares = {**self._values, **changed}, self._spares.copy()
        for name, new in changed.items():
            old = self._values.get(name)
            if isinstance(old, DeviceTensor) and old is not new:
                spares[name] = old
            else:
                spares.pop(name, None)
        self._values, self._spares, self._undefined = values, spares, _NONE


def _is_alike(old: Resident | None, new: Resident) -> bool:
    """Whether a step that is bound to the old value can take the new one."""
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return (old.dtype, old.shape) == (new.dtype, new.shape)
    return old is new


def _check_fed_back(executable: Executable, values: Mapping[str, Resident]) -> None:
    """Another model of the stream, or a run with other shapes, may have given one its value."""
    for name in values.keys() & executable.model.variables.zeroed:
        held, wanted = values[name], executable.initial_variables[name]
        if (held.dtype, held.shape) != (wanted.dtype, wanted.shape):
            raise invalid(
                f"the stream holds {held.dtype} {shape_text(held.shape)} for the variable {name}, "
                f"but this model takes {wanted.dtype} {shape_text(wanted.shape)}"
            )
