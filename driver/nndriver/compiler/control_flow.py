"""IF and WHILE. The runtime decides, and the backends run the bodies."""

import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from nndriver.backend.context import current as current_run
from nndriver.compiler.partition import Part
from nndriver.compiler.plans import Stopwatch, Values, compilations
from nndriver.errors import DriverError, ErrorStatus, located, require
from nndriver.graph.validation import ValidSubgraph
from nndriver.model.types import Array

HAL_LOOP_SECONDS = 2.0
EXTENDED_LOOP_SECONDS = 15.0
# Compiling is not the loop's doing, yet a loop whose shapes keep growing must still end.
_COMPILING_TURN_SECONDS = 0.02


class Callee(Protocol):
    def run(self, inputs: Sequence[Array | None], stopwatch: Stopwatch | None) -> list[Array]: ...


def loop_seconds(extended: bool) -> float:
    """The limit of a loop in this thread's run."""
    terms = current_run.terms
    if terms and terms.loop_seconds is not None:
        return terms.loop_seconds
    return EXTENDED_LOOP_SECONDS if extended else HAL_LOOP_SECONDS


def endless_loop(seconds: float) -> DriverError:
    message = f"the loop did not end in {seconds:g} s"
    return DriverError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, message)


def _is_true(condition: Array | None) -> bool:
    require(condition is not None and condition.size == 1, "its condition must be one element")
    return bool(condition is not None and condition.item())


class ControlStep:
    def __init__(
        self,
        part: Part,
        valid: ValidSubgraph,
        callees: Sequence[Callee],
        constants: Mapping[int, Array],
    ) -> None:
        self.part = part
        (self._position,) = part.operations
        self._valid = valid
        self._callees = callees
        self._constants = constants

    def run(self, values: Values, stopwatch: Stopwatch | None = None) -> None:
        subgraph, binding = self._valid.subgraph, self._valid.bindings[self._position]
        assert binding is not None
        inputs = [values[i] if i in values else self._constants.get(i) for _, i in binding.data]
        inner = stopwatch and Stopwatch(stopwatch.per_kernel)
        with located(subgraph.describe_operation(self._position)):
            if binding.operator.name == "IF":
                results = self._callees[0 if _is_true(inputs[0]) else 1].run(inputs[1:], inner)
            else:
                results = self._loop(inputs, inner)
        if stopwatch and inner:
            stopwatch.absorb(inner, binding.operator.name, self._position)
        values.update(zip(binding.outputs, results, strict=False))

    def _loop(self, current: list[Array | None], stopwatch: Stopwatch | None) -> list[Array]:
        condition, body = self._callees
        limit, terms, spent = loop_seconds(self._valid.extended), current_run.terms, 0.0
        while spent <= limit:
            if terms:
                terms.check_turn()
            start, compiled = time.monotonic(), compilations.count
            if not _is_true(condition.run(current, stopwatch)[0]):
                require(all(each is not None for each in current), "an argument is omitted")
                return [each.copy() for each in current if each is not None]
            carried = body.run(current, stopwatch)
            current[: len(carried)] = carried
            spent += (
                time.monotonic() - start
                if compilations.count == compiled
                else _COMPILING_TURN_SECONDS
            )
        raise endless_loop(limit)
