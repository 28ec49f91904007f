"""A model with each operation on a backend: constants folded, the rest cut into parts."""

from contextlib import suppress

from nndriver.errors import DriverError
from nndriver.graph.validation import Facts, ValidSubgraph
from nndriver.model.types import Array, is_known
from nndriver.runtime.discovery import Backends
from nndriver.runtime.partition import partition
from nndriver.runtime.plans import PlanCache, Stopwatch, Values


class Program:
    def __init__(self, valid: ValidSubgraph, backends: Backends, placement: list[str]) -> None:
        self.placement = placement
        self._valid = valid
        self._backends = backends
        self._constants = valid.constants()
        folded = self._fold_constants()
        self._parts = self._cut(set(range(len(placement))) - folded)
        self._constant_outputs = {
            index: self._constants.values[index]
            for index in valid.subgraph.outputs
            if index in self._constants.values
        }
        self.static = self._constants.copy()
        """What holds for every run."""
        valid.propagate(self.static)

    def compile_expected(self) -> None:
        """Compiles now for the shapes that are fixed or likely, so that the first run is quick."""
        facts = self._likely_facts()
        for cache in self._parts:
            part = cache.part
            if not part.parameters and all(index in facts.shapes for index in part.data):
                cache.plan({index: facts.shapes[index] for index in part.data}, {})

    def run(self, inputs: Values, stopwatch: Stopwatch | None) -> list[Array]:
        values = dict(inputs)
        for cache in self._parts:
            cache.run(values, stopwatch)
        values.update((index, array.copy()) for index, array in self._constant_outputs.items())
        return [a for index in self._valid.subgraph.outputs if (a := values[index]) is not None]

    def _cut(self, positions: set[int]) -> list[PlanCache]:
        parts = partition(self._valid, self.placement, positions, self._constants.shapes)
        return [
            PlanCache(part, self._valid, self._constants, self._backends[part.backend])
            for part in parts
            if part.outputs
        ]

    def _fold_constants(self) -> set[int]:
        """Runs once, on their own backends, the operations that no input reaches."""
        constant = set(self._constants.shapes)
        folded = set()
        for position, operation in enumerate(self._valid.subgraph.operations):
            if constant.issuperset(operation.inputs):
                constant.update(operation.outputs)
                folded.add(position)
        values: Values = {}
        for cache in self._cut(folded):
            cache.run(values)
        self._constants.learn(values)
        return folded

    def _likely_facts(self) -> Facts:
        facts, subgraph = self._constants.copy(), self._valid.subgraph
        for index in subgraph.inputs:
            if is_known(shape := subgraph.operands[index].default_shape):
                facts.shapes[index] = shape
        # A file with free image sizes may state a 1x1 placeholder that its filters don't fit.
        with suppress(DriverError):
            self._valid.propagate(facts)
            return facts
        return self.static
