"""IF and WHILE. The driver decides, and the backends run the bodies."""

import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from nndriver.backend.context import endless_loop
from nndriver.compiler.context import RunContext, Stopwatch
from nndriver.compiler.partition import Part
from nndriver.compiler.plans import Values
from nndriver.errors import located, require
from nndriver.graph.validation import ValidSubgraph
from nndriver.model.types import Array

# Compiling is not the loop's doing, yet a loop whose shapes keep growing must still end.
_COMPILING_TURN_SECONDS = 0.02


class Callee(Protocol):
    def run(self, inputs: Sequence[Array | None], context: RunContext) -> list[Array]: ...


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

    def run(self, values: Values, context: RunContext) -> None:
        subgraph, binding = self._valid.subgraph, self._valid.bindings[self._position]
        assert binding is not None
        inputs = [values[i] if i in values else self._constants.get(i) for _, i in binding.data]
        outer = context.stopwatch
        inner = context.stopwatch = outer and Stopwatch(outer.per_kernel)
        try:
            with located(subgraph.describe_operation(self._position)):
                if binding.operator.name == "IF":
                    branch = self._callees[0 if _is_true(inputs[0]) else 1]
                    results = branch.run(inputs[1:], context)
                else:
                    results = self._loop(inputs, context)
        finally:
            context.stopwatch = outer
        if outer and inner:
            outer.absorb(inner, binding.operator.name, self._position)
        values.update(zip(binding.outputs, results, strict=False))

    def _loop(self, current: list[Array | None], context: RunContext) -> list[Array]:
        condition, body = self._callees
        limit, spent = context.loop_seconds(self._valid.extended), 0.0
        while spent <= limit:
            context.check()
            start, compilations = time.monotonic(), context.compilations
            if not _is_true(condition.run(current, context)[0]):
                require(all(each is not None for each in current), "an argument is omitted")
                return [each.copy() for each in current if each is not None]
            carried = body.run(current, context)
            current[: len(carried)] = carried
            has_compiled = context.compilations > compilations
            spent += _COMPILING_TURN_SECONDS if has_compiled else time.monotonic() - start
        raise endless_loop(limit)
