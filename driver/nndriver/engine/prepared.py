"""A prepared model in this process, with its streams and bursts."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from nndriver import budget
from nndriver.backend.context import Terms
from nndriver.backend.contract import Backend, DeviceTensor
from nndriver.backend.discovery import Backends
from nndriver.backend.residency import Resident, Room, device_tensor
from nndriver.compiler.plans import Stopwatch
from nndriver.compiler.runner import Runner
from nndriver.engine.inputs import checked_inputs
from nndriver.engine.outputs import check_output_sizes, check_room
from nndriver.engine.scheduler import Scheduler
from nndriver.engine.state import VariableStore
from nndriver.errors import (
    DriverError,
    as_driver_error,
    invalid,
    require,
)
from nndriver.formats.model import Model
from nndriver.graph.batching import with_batch
from nndriver.graph.validation import Facts, ValidSubgraph, validate, validate_subgraphs
from nndriver.graph.vouching import vouched_bytes
from nndriver.interface import (
    Burst,
    FallbackWarning,
    Inputs,
    PreparedModel,
    Priority,
    Stream,
    TensorInfo,
    Timing,
)
from nndriver.model.types import Array, Shape, is_known

# A smaller variable costs more in copies of its own than in travelling with the other tensors.
DEVICE_VARIABLE_BYTES = 2**16

_serials = count(1)
_shape_of, _size_of = attrgetter("shape"), attrgetter("nbytes")

_Value = TypeVar("_Value")


def _warn(log: list[str], message: str) -> None:
    log.append(message)
    warnings.warn(message, FallbackWarning, stacklevel=2)


def whole_file(model: Model, backends: Backends) -> tuple[ValidSubgraph, Backends] | None:
    """Where the first choice can run the file as it is, nothing is gained by taking it apart."""
    name, backend = next(iter(backends.items()))
    if model.whole_file is None or not backend.runs_tflite:
        return None
    valid = validate_subgraphs(model.whole_file, (), extended=True)
    vouch = lru_cache(1)(partial(vouched_bytes, validate(model)))
    return replace(valid, vouch=vouch), {name: backend}


def initial_variables(
    model: Model, backends: Backends, warn: Callable[[str], None]
) -> dict[str, Array]:
    if model.variables.initializer is None:
        return {}
    initializer = validate_subgraphs(model.variables.initializer, (), extended=True)
    values = Runner(initializer, backends, warn).run([], None)
    return dict(zip(model.variables.initialized, values, strict=True))


def variable_inputs(model: Model, values: Mapping[str, _Value]) -> list[_Value]:
    """The value of each variable that the model reads."""
    try:
        return [values[name] for name in model.variables.read]
    except KeyError as error:
        name = error.args[0]
        raise invalid(f"the variable {name} is read before anything has given it a value") from None


def describe_model(
    model: Model, facts: Facts | None = None
) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """Its inputs and outputs."""
    if facts is None:
        valid = validate(model)
        valid.propagate(facts := valid.constants())

    def describe(index: int) -> TensorInfo:
        operand = model.main.operands[index]
        scale = operand.scale if operand.type.is_quantized else 0.0
        shape = facts.shapes.get(index, operand.shape)
        return TensorInfo(operand.name, operand.type.dtype, shape, scale, operand.zero_point)

    return [*map(describe, model.inputs)], [*map(describe, model.outputs)]


def _is_large(dtype: np.dtype[Any], shape: Shape | None) -> bool:
    return is_known(shape) and math.prod(shape) * dtype.itemsize >= DEVICE_VARIABLE_BYTES


class LocalPreparedModel(PreparedModel):
    scheduler: Scheduler
    priority: Priority
    """Both are set by the device that hands it out."""

    def __init__(self, model: Model, backends: Backends, half: bool = False) -> None:
        valid = validate(model)
        self.warnings: list[str] = []
        self._model = model
        self._backends, self._half = backends, half
        self.first_choice = next(iter(backends))
        self.serial = next(_serials)
        self.input_operands = [model.main.operands[index] for index in model.inputs]
        self.output_operands = [model.main.operands[index] for index in model.outputs]
        warn = partial(_warn, self.warnings)
        runner, facts = None, valid.constants()
        if whole := whole_file(model, backends):
            with suppress(DriverError):  # Taken apart, the model may still run, or say why not.
                runner = Runner(*whole, warn)
        self._runs_whole = runner is not None
        if runner is None:
            runner = Runner(valid, backends, warn, half)
            facts = runner.static.copy()
        valid.propagate(facts)
        self._runner: Runner | None = runner
        self._initial = initial_variables(model, backends, warn)
        self._note_placement(runner)
        self.inputs, self.outputs = describe_model(model, facts)
        self._is_stateful = bool(model.variables.read or model.variables.written)
        written = (model.main.operands[index] for index in model.main.outputs[len(self.outputs) :])
        self._has_large_variables = any(
            _is_large(each.type.dtype, each.shape or each.default_shape) for each in written
        )
        # Booleans and strings are never used as they come.
        is_plain = all(each.dtype.kind not in "bO" for each in self.inputs)
        self.usual_inputs = None
        if runner.replay and is_plain:
            dtypes = (each.dtype for each in self.inputs)
            self.usual_inputs = list(zip(dtypes, runner.replay.shapes, strict=False))

    def execute(self, inputs: Inputs, *, output_sizes: Sequence[int] | None = None) -> list[Array]:
        return self.run(inputs, None, None, output_sizes)

    def execute_timed(self, inputs: Inputs, *, kernels: bool = False) -> tuple[list[Array], Timing]:
        stopwatch, start = Stopwatch(kernels), time.perf_counter_ns()
        return self.run(inputs, None, stopwatch), self.timing(stopwatch, start)

    def execute_async(
        self, inputs: Inputs, *, timeout: float | None = None, loop_timeout: float | None = None
    ) -> Future[list[Array]]:
        terms = Terms(priority=self.priority)
        terms.limit(timeout, loop_timeout)
        given = [*inputs] if isinstance(inputs, list) else inputs
        return self.scheduler.submit(terms, partial(self.run, given, None, None))

    def burst(self) -> Burst:
        self._open_runner()
        return LocalBurst(self)

    def stream(self, sharing: Stream | None = None) -> Stream:
        if sharing is not None and not isinstance(sharing, LocalStream):
            raise invalid("streams can share variables only within one device")
        return LocalStream(self, VariableStore() if sharing is None else sharing.open_store())

    def release(self) -> None:
        self._runner = None

    def twin(self, priority: Priority) -> "LocalPreparedModel":
        """Another model to whoever holds it, on the same compiled code."""
        twin = copy.copy(self)
        twin.serial, twin.priority = next(_serials), priority
        twin._note_placement(self._open_runner())
        return twin

    def at_batch(self, size: int) -> "LocalPreparedModel":
        """On the backends that this one uses, so that no row is computed anywhere else."""
        model = with_batch(self._model, size)
        used = {name: each for name, each in self._backends.items() if name in self.placement}
        with budget.charging(budget.Account()):
            prepared = LocalPreparedModel(model, used, self._half)
        require({*prepared.placement} == {*used}, f"at batch {size} it runs on other backends")
        return prepared

    def run(
        self,
        inputs: Inputs,
        store: VariableStore | None,
        stopwatch: Stopwatch | None,
        output_sizes: Sequence[int] | None = None,
    ) -> list[Array]:
        """A run that fails leaves the store as it was."""
        arrays = self._checked(inputs)
        if output_sizes is not None:
            check_output_sizes(self.output_operands, output_sizes)
        elif not self._is_stateful:
            return self._run_subgraph(arrays, stopwatch)
        may_keep = store is not None and self._has_large_variables
        # Only variables need a shared store, and with it, one run at a time.
        is_kept = store is not None and self._is_stateful
        store, variables = (self._is_stateful and store) or VariableStore(), self._model.variables
        with store.lock:
            values = store.values
            try:
                state = [values[name] for name in variables.read]
            except KeyError:
                state = variable_inputs(self._model, self._initial | values)
            store.uses_device |= may_keep
            room = partial(self._room_for_variable, store) if store.uses_device else None
            results = self._run_subgraph([*arrays, *state], stopwatch, room)
            if output_sizes is not None:
                check_room(results[: len(self.outputs)], output_sizes)
            if is_kept:
                state = results[len(self.outputs) :]
                key = self.serial, (*map(_shape_of, state),) if room else sum(map(_size_of, state))
                if key != store.charged_for:
                    store.charge(zip(variables.written, state, strict=True), key)
            keep = store.replace if room else values.__setitem__
            for name in reversed(variables.written):
                keep(name, results.pop())
        return results

    def run_on_device(
        self, inputs: Sequence[Resident | None], room: Room | None, stopwatch: Stopwatch | None
    ) -> list[Resident]:
        """From the initial variables. The caller has checked the inputs' types and shapes."""
        state = variable_inputs(self._model, self._initial)
        return self._run_subgraph([*inputs, *state], stopwatch, room)[: len(self.outputs)]

    def timing(self, stopwatch: Stopwatch, start_ns: int) -> Timing:
        elapsed, times = time.perf_counter_ns() - start_ns, stopwatch.kernels
        if self._runs_whole:
            times = [replace(each, operations=(*range(len(self.placement)),)) for each in times]
        return Timing(stopwatch.device_ns, elapsed, tuple(times))

    def backends_in_use(self) -> list[Backend]:
        return [backend for name, backend in self._backends.items() if name in self.placement]

    def are_usual(self, inputs: Sequence[Array | None]) -> bool:
        return self.usual_inputs == [x is not None and (x.dtype, x.shape) for x in inputs]

    def inert_inputs(self, inputs: Sequence[Array | None]) -> set[int]:
        """The positions of those that may change during a run, and spoil only its numbers.

        Every value of theirs is legal, and none decides a shape, a plan, a branch or an address.
        """
        if not self.are_usual(inputs):
            return set()
        kinds = enumerate(operand.type for operand in self.input_operands)
        return {position for position, each in kinds if each.is_quantized or each.dtype.kind == "f"}

    def _room_for_variable(
        self, store: VariableStore, position: int, shape: Shape
    ) -> DeviceTensor | None:
        dtype = self._model.main.operands[self._model.main.outputs[position]].type.dtype
        if position < len(self.outputs) or not _is_large(dtype, shape):
            return None
        spare = store.spares.get(self._model.variables.written[position - len(self.outputs)])
        if spare is not None and (spare.dtype, spare.shape) == (dtype, shape):
            return spare
        return device_tensor(self.backends_in_use(), dtype, shape)

    def _checked(self, inputs: Any) -> list[Array | None]:
        """Arrays of the usual types and shapes need no closer look."""
        if type(inputs) is list and self.usual_inputs == [
            type(each) is np.ndarray and (each.dtype, each.shape) for each in inputs
        ]:
            return inputs
        return checked_inputs(self.input_operands, inputs)

    def _open_runner(self) -> Runner:
        runner = self._runner
        if runner is None:
            raise invalid("the prepared model has been released")
        return runner

    def _run_subgraph(
        self, inputs: list[Any], stopwatch: Stopwatch | None, room: Room | None = None
    ) -> list[Any]:
        """Without `room`, every tensor is an array."""
        runner = self._runner or self._open_runner()
        try:
            if room is None:
                return runner.run(inputs, stopwatch)
            return [*runner.run_on_device(inputs, room, stopwatch)]
        except DriverError:
            raise
        except Exception as error:
            raise as_driver_error(error) from error
        finally:
            if self.warnings:
                self._note_placement(runner)

    def _note_placement(self, runner: Runner) -> None:
        self.placement = runner.placement * (
            len(self._model.main.operations) if self._runs_whole else 1
        )


class LocalStream(Stream):
    def __init__(self, prepared: LocalPreparedModel, store: VariableStore) -> None:
        self._prepared = prepared
        self._store: VariableStore | None = store

    def execute(self, inputs: Inputs) -> list[Array]:
        return self._prepared.run(inputs, self.open_store(), None)

    def reset(self, *, keep_resources: bool = False) -> None:
        self.open_store().reset(keep_resources)

    def close(self) -> None:
        self._store = None

    def open_store(self) -> VariableStore:
        if self._store is None:
            raise invalid("the stream has been closed")
        return self._store


class LocalBurst(Burst):
    """There is no call to save here."""

    def __init__(self, prepared: LocalPreparedModel) -> None:
        self._prepared: LocalPreparedModel | None = prepared

    def execute(self, inputs: Inputs) -> list[Array]:
        prepared = self._prepared
        if prepared is None:
            raise invalid("the burst has been closed")
        return prepared.run(inputs, None, None)

    def close(self) -> None:
        self._prepared = None
