"""A whole model, compiled. It holds no request's tensors, so many requests can share it."""

import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from nndriver import budget
from nndriver.backend.contract import Backend, DeviceType
from nndriver.backend.discovery import Backends
from nndriver.backend.residency import Room, has_own_memory, stays_on_device
from nndriver.compiler.context import RunContext, Stopwatch
from nndriver.compiler.runner import Runner
from nndriver.compiler.support import Failures
from nndriver.errors import DriverError, invalid, require
from nndriver.formats.model import Model
from nndriver.graph.batching import with_batch
from nndriver.graph.batching.steps import with_idle_steps
from nndriver.graph.validation import Facts, ValidSubgraph, validate, validate_subgraphs
from nndriver.graph.vouching import vouched_bytes
from nndriver.interface import FallbackWarning, TensorInfo, Timing
from nndriver.model.types import Array, Shape

_Value = TypeVar("_Value")


class Executable:
    def __init__(
        self, model: Model, backends: Backends, half: bool = False, declined: Failures | None = None
    ) -> None:
        valid = validate(model)
        self.model, self._backends, self._half = model, backends, half
        self._declined = declined
        self.first_choice = next(iter(backends))
        self.warnings: list[str] = []
        self.input_operands = [model.main.operands[index] for index in model.inputs]
        self.output_operands = [model.main.operands[index] for index in model.outputs]
        self.is_stateful = bool(model.variables.read or model.variables.written)
        warn = partial(_warn, self.warnings)
        runner, facts = None, valid.certain[0]
        if whole := whole_file(model, backends):
            with suppress(DriverError):  # Taken apart, the model may still run, or say why not.
                runner = Runner(*whole, warn)
        self._runs_whole = runner is not None
        if runner is None:
            runner = Runner(valid, backends, warn, half, declined)
            valid.propagate(facts := runner.static.copy())
        self.runner = runner
        """Its inputs and outputs are the model's, followed by the variables."""
        self.initial_variables = initial_variables(model, backends, warn)
        self.inputs, self.outputs = describe_model(model, facts)
        written = {i: model.main.operands[i] for i in model.main.outputs[len(model.outputs) :]}
        self.writes_large_variables = any(map(has_own_memory, backends.values())) and any(
            stays_on_device(
                each.type.dtype, facts.shapes.get(i) or each.shape or each.default_shape
            )
            for i, each in written.items()
        )

        self.usual_inputs: list[tuple[Any, Any]] | None = None
        """The type and shape of each input, where those alone decide every plan."""
        # Booleans and strings are never used as they come.
        if runner.replay and all(each.dtype.kind not in "bO" for each in self.inputs):
            dtypes = (each.dtype for each in self.inputs)
            self.usual_inputs = list(zip(dtypes, runner.replay.shapes, strict=False))

    @property
    def placement(self) -> list[str]:
        """The backend of each operation. It changes when a backend fails to compile."""
        return self.runner.placement * (len(self.model.main.operations) if self._runs_whole else 1)

    def backends_in_use(self) -> list[Backend]:
        return [each for name, each in self._backends.items() if name in self.runner.placement]

    def uses_cpu(self) -> bool:
        return any(each.device_type is DeviceType.CPU for each in self.backends_in_use())

    def run(
        self,
        inputs: Sequence[Any],
        context: RunContext,
        room: Room | None = None,
        is_usual: bool = False,
    ) -> list[Any]:
        """From the initial variables, on inputs that have been checked.

        With `room`, inputs and outputs may be on a device. `is_usual` says that the inputs are
        as `usual_inputs`, which spares a second look.
        """
        replay = self.runner.replay
        if is_usual and replay and not (self.is_stateful or room or context.stopwatch):
            return replay.run(inputs, context)
        if self.is_stateful:
            inputs = [*inputs, *variable_inputs(self.model, self.initial_variables)]
        results = self.runner.run(inputs, context, room)
        return results[: len(self.outputs)] if self.is_stateful else results

    def run_rows(self, rows: Sequence[Sequence[Array]], context: RunContext) -> list[Any]:
        """For a batched model. Each of `rows` has the usual inputs of the model at batch 1."""
        replay, inputs = self.runner.replay, list[Any](zip(*rows, strict=True))
        workload = replay and replay.sole_plan and replay.sole_plan.workload
        if replay and workload and workload.takes_rows and not self.is_stateful:
            return replay.run(inputs, context)
        return self.run([*map(np.concatenate, inputs)], context)

    def at_batch(self, size: int, client: Hashable, of_streams: bool = False) -> "Executable":
        """On the backends that this one uses, so that no row is computed anywhere else.

        `of_streams` adds a last input, which has a 0 for each row whose variables must stay.
        """
        require(not self._declined, "parts of it were placed by their cost at batch 1")
        used = {name: x for name, x in self._backends.items() if name in self.runner.placement}
        with budget.charging(budget.Account(client=client)):
            model = with_idle_steps(self.model) if of_streams else self.model
            batched = Executable(with_batch(model, size), used, self._half)
        require({*batched.placement} == {*used}, f"at batch {size} it runs on other backends")
        return batched

    def timing(self, stopwatch: Stopwatch, driver_ns: int) -> Timing:
        kernels = stopwatch.kernels
        if self._runs_whole:
            kernels = [replace(each, operations=(*range(len(self.placement)),)) for each in kernels]
        return Timing(stopwatch.device_ns, driver_ns, tuple(kernels))


def whole_file(model: Model, backends: Backends) -> tuple[ValidSubgraph, Backends] | None:
    """Where the first choice can run the file as it is, nothing is gained by taking it apart."""
    name, backend = next(iter(backends.items()))
    if model.whole_file is None or not backend.runs_tflite or _is_constant(validate(model)):
        return None
    valid = validate_subgraphs(model.whole_file, (), extended=True)
    vouch = lru_cache(1)(partial(vouched_bytes, validate(model.unwired or model)))
    return replace(valid, vouch=vouch), {name: backend}


def _is_constant(valid: ValidSubgraph) -> bool:
    """Whether its inputs, or its outputs, are all empty. Taken apart, it then needs no run."""
    sides, shapes = (valid.subgraph.inputs, valid.subgraph.outputs), valid.certain[0].shapes
    return any(side and all(0 in (shapes.get(index) or ()) for index in side) for side in sides)


def initial_variables(
    model: Model, backends: Backends, warn: Callable[[str], None]
) -> dict[str, Array]:
    zeros = _zeroed_variables(model)
    if model.variables.initializer is None:
        return zeros
    initializer = validate_subgraphs(model.variables.initializer, (), extended=True)
    values = Runner(initializer, backends, warn).run([], RunContext())
    return dict(zip(model.variables.initialized, values, strict=True)) | zeros


def _zeroed_variables(model: Model) -> dict[str, Array]:
    """Variables of one shape and type share their array, which no run changes."""
    read = dict(zip(model.variables.read, model.main.inputs[len(model.inputs) :], strict=True))

    @cache
    def zeros(shape: Shape, zero_point: int, dtype: np.dtype[Any]) -> Array:
        charge = budget.Charge(math.prod(shape) * dtype.itemsize, "the initial variables")
        charge.tie_to(array := np.full(shape, zero_point, dtype))
        return array

    operands = {name: model.main.operands[read[name]] for name in model.variables.zeroed}
    return {name: zeros(x.shape, x.zero_point, x.type.dtype) for name, x in operands.items()}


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
    shapes = (facts or validate(model).certain[0]).shapes

    def describe(index: int) -> TensorInfo:
        operand = model.main.operands[index]
        scale = operand.scale if operand.type.is_quantized else 0.0
        shape = shapes.get(index, operand.shape)
        return TensorInfo(operand.name, operand.type.dtype, shape, scale, operand.zero_point)

    return [*map(describe, model.inputs)], [*map(describe, model.outputs)]


def _warn(log: list[str], message: str) -> None:
    log.append(message)
    warnings.warn(message, FallbackWarning, stacklevel=2)
