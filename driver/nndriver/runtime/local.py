"""The driver in this process. The service is this behind gRPC."""

import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from nndriver.errors import DriverError, ErrorStatus, as_driver_error, invalid, only_driver_errors
from nndriver.formats.model import Model
from nndriver.graph.validation import Facts, ValidSubgraph, validate, validate_subgraphs
from nndriver.model.types import Array
from nndriver.runtime.choice import Choice, Chooser
from nndriver.runtime.discovery import Backends, start_backends
from nndriver.runtime.inputs import checked_inputs
from nndriver.runtime.interface import (
    BackendInfo,
    Capabilities,
    Device,
    FallbackWarning,
    Inputs,
    OperationSupport,
    PreparedModel,
    Stream,
    TensorInfo,
    Timing,
)
from nndriver.runtime.outputs import check_output_sizes, check_room
from nndriver.runtime.plans import Stopwatch
from nndriver.runtime.runner import Runner
from nndriver.runtime.state import VariableStore
from nndriver.runtime.support import ask_backends


def _warn(log: list[str], message: str) -> None:
    log.append(message)
    warnings.warn(message, FallbackWarning, stacklevel=2)


def _whole_file(model: Model, backends: Backends) -> tuple[ValidSubgraph, Backends] | None:
    """Where the first choice can run the file as it is, nothing is gained by taking it apart."""
    name, backend = next(iter(backends.items()))
    if model.whole_file is None or not backend.runs_tflite:
        return None
    return validate_subgraphs(model.whole_file, (), extended=True), {name: backend}


def _explain(model: Model, backends: Backends) -> list[OperationSupport]:
    valid, whole = validate(model), _whole_file(model, backends)
    if whole and (name := ask_backends(*whole)[0].backend):
        return [OperationSupport(each.type, name, {}) for each in model.main.operations]
    return ask_backends(valid, backends)


def initial_variables(
    model: Model, backends: Backends, warn: Callable[[str], None]
) -> dict[str, Array]:
    if model.variables.initializer is None:
        return {}
    initializer = validate_subgraphs(model.variables.initializer, (), extended=True)
    values = Runner(initializer, backends, warn).run([], None)
    return dict(zip(model.variables.initialized, values, strict=True))


def variable_inputs(model: Model, values: dict[str, Array]) -> list[Array]:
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


class LocalPreparedModel(PreparedModel):
    def __init__(self, model: Model, backends: Backends, half: bool = False) -> None:
        valid = validate(model)
        self.warnings: list[str] = []
        self._model = model
        self._operands = [model.main.operands[index] for index in model.inputs]
        warn = partial(_warn, self.warnings)
        runner, facts = None, valid.constants()
        if whole := _whole_file(model, backends):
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
        # Booleans and strings are never used as they come.
        is_plain = all(each.dtype.kind not in "bO" for each in self.inputs)
        self._usual_inputs = None
        if runner.replay and is_plain:
            dtypes = (each.dtype for each in self.inputs)
            self._usual_inputs = list(zip(dtypes, runner.replay.shapes, strict=False))

    def execute(self, inputs: Inputs, *, output_sizes: Sequence[int] | None = None) -> list[Array]:
        return self.run(inputs, None, None, output_sizes)

    def execute_timed(
        self,
        inputs: Inputs,
        *,
        kernels: bool = False,
        store: VariableStore | None = None,
        output_sizes: Sequence[int] | None = None,
    ) -> tuple[list[Array], Timing]:
        stopwatch, start = Stopwatch(kernels), time.perf_counter_ns()
        outputs = self.run(inputs, store, stopwatch, output_sizes)
        elapsed = time.perf_counter_ns() - start
        times = stopwatch.kernels
        if self._runs_whole:
            times = [replace(each, operations=(*range(len(self.placement)),)) for each in times]
        return outputs, Timing(stopwatch.device_ns, elapsed, tuple(times))

    def stream(self, sharing: Stream | None = None) -> Stream:
        if sharing is not None and not isinstance(sharing, LocalStream):
            raise invalid("streams can share variables only within one device")
        return LocalStream(self, VariableStore() if sharing is None else sharing.open_store())

    def release(self) -> None:
        self._runner = None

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
            operands = self._model.main.operands
            check_output_sizes([operands[index] for index in self._model.outputs], output_sizes)
        elif not self._is_stateful:
            return self._run_subgraph(arrays, stopwatch)
        # Only variables need a shared store, and with it, one run at a time.
        store, variables = (self._is_stateful and store) or VariableStore(), self._model.variables
        with store.lock:
            values = store.values
            try:
                state = [values[name] for name in variables.read]
            except KeyError:
                state = variable_inputs(self._model, self._initial | values)
            results = self._run_subgraph([*arrays, *state], stopwatch)
            if output_sizes is not None:
                check_room(results[: len(self.outputs)], output_sizes)
            for name in reversed(variables.written):
                values[name] = results.pop()
        return results

    def _checked(self, inputs: Any) -> list[Array | None]:
        """Arrays of the usual types and shapes need no closer look."""
        if type(inputs) is list and self._usual_inputs == [
            type(each) is np.ndarray and (each.dtype, each.shape) for each in inputs
        ]:
            return inputs
        return checked_inputs(self._operands, inputs)

    def _run_subgraph(self, arrays: list[Array | None], stopwatch: Stopwatch | None) -> list[Array]:
        runner = self._runner
        if runner is None:
            raise invalid("the prepared model has been released")
        try:
            return runner.run(arrays, stopwatch)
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


class LocalDevice(Device):
    def __init__(
        self, backends: Backends, *, fp16_enabled: bool = False, by_cost: bool = False
    ) -> None:
        """`by_cost` keeps small models off a GPU. Without it, the order of `backends` is strict."""
        self._backends = backends
        self._chooser = Chooser(backends) if by_cost else None
        self._fp16_enabled = fp16_enabled
        self._prepared: weakref.WeakSet[LocalPreparedModel] = weakref.WeakSet()
        self._closed = False

    def get_capabilities(self) -> Capabilities:
        backends = (
            BackendInfo(n, b.device, b.device_type) for n, b in self._open_backends().items()
        )
        return Capabilities(version("nndriver"), tuple(backends))

    def explain_support(self, model: Model) -> list[OperationSupport]:
        with only_driver_errors():
            choice = self._choose(model, half=False)
            answers = _explain(model, choice.backends)
            for name in reversed([each for each in self._backends if each not in choice.backends]):
                own = ask_backends(validate(model), {name: self._backends[name]})
                answers = [
                    replace(answer, refusals={name: choice.reason} | its.refusals | answer.refusals)
                    for answer, its in zip(answers, own, strict=True)
                ]
            return answers

    def prepare(self, model: Model, *, half: bool = False) -> LocalPreparedModel:
        with only_driver_errors():
            half = half or (self._fp16_enabled and isinstance(model, Model) and model.relaxed)
            choice = self._choose(model, half)
            prepared = choice.prepared or LocalPreparedModel(model, choice.backends, half)
        self._prepared.add(prepared)
        return prepared

    def close(self) -> None:
        self._closed = True
        for prepared in list(self._prepared):
            prepared.release()

    def _host_bytes(self, size: int) -> Array | None:
        for backend in self._open_backends().values():
            if (memory := backend.pinned_bytes(size)) is not None:
                memory.fill(0)
                return memory
        return None

    def _choose(self, model: Model, half: bool) -> Choice[LocalPreparedModel]:
        backends = self._open_backends()
        if self._chooser is None:
            return Choice(backends)
        return self._chooser.choose(model, lambda cpus: LocalPreparedModel(model, cpus, half))

    def _open_backends(self) -> Backends:
        if self._closed:
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the device has been closed")
        return self._backends


def open_device(
    compute: str | Sequence[str] | None = None, *, fp16_enabled: bool = False
) -> Device:
    """Starts the driver in this process. `compute` lists the only backends to use, best first.

    `fp16_enabled` runs in half precision the models that are marked as tolerating it.
    """
    return LocalDevice(start_backends(compute), fp16_enabled=fp16_enabled, by_cost=compute is None)
