"""Compiles a part for the shapes and parameters that arrive, and keeps the latest plans."""

import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from nndriver import budget
from nndriver.backend.contract import Backend, DeviceTensor, Workload
from nndriver.backend.residency import stays_on_device
from nndriver.compiler.context import RunContext
from nndriver.compiler.partition import Part
from nndriver.compiler.support import first_refusal, offered_to
from nndriver.errors import DriverError, ErrorStatus, OverLimit, OverMemoryLimit, as_driver_error
from nndriver.forking import new_lock
from nndriver.garbage import rare_collections
from nndriver.graph.footprint import constant_bytes, total_bytes
from nndriver.graph.ir import Graph, Tensor, Variable
from nndriver.graph.lowering import Lowering
from nndriver.graph.passes import simplify
from nndriver.graph.patterns import fuse_patterns
from nndriver.graph.validation import Facts, ValidSubgraph
from nndriver.model.types import Array, Shape

MAX_PLANS = 8

Values = dict[int, Array | None]
"""Arrays by operand index. None is an omitted operand."""


class CompileFailure(Exception):
    """The backend cannot run these operations after all, though another might."""

    def __init__(self, backend: str, operations: tuple[int, ...], cause: DriverError) -> None:
        super().__init__(backend, operations, cause)
        self.backend = backend
        self.operations = operations
        self.cause = cause


@dataclass
class Plan:
    workload: Workload | None
    """None when every output is empty."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    empty_outputs: dict[int, Tensor]
    operations: tuple[int, ...]
    shapes: tuple[Shape | None, ...]
    """Of the outputs. None where only a run tells."""
    charge: budget.Charge
    """For its nodes and its outputs. The workload has its own for the rest."""
    last_use: int = 0

    @property
    def updates_in_place(self) -> bool:
        return bool(self.workload and self.workload.updates_in_place) and None not in self.shapes

    def run(self, values: Values, context: RunContext) -> None:
        for index, tensor in self.empty_outputs.items():
            values[index] = np.empty(tensor.shape, tensor.dtype)
        if self.workload is not None:
            inputs = [array for index in self.inputs if (array := values[index]) is not None]
            results = (
                context.stopwatch.run(self.workload, inputs, context, self.operations)
                if context.stopwatch
                else self.workload.run_within(inputs, context)
            )
            values.update(zip(self.outputs, results, strict=True))

    def run_on_device(
        self,
        values: dict[int, Any],
        targets: Sequence[DeviceTensor | None],
        context: RunContext,
    ) -> None:
        """The values may be on a device. There is a target, or None, for each output."""
        if self.workload is None:
            return self.run(values, context)
        for index, tensor in self.empty_outputs.items():
            values[index] = np.empty(tensor.shape, tensor.dtype)
        inputs = [value for index in self.inputs if (value := values[index]) is not None]
        if not any(isinstance(each, DeviceTensor) for each in (*inputs, *targets)):
            return self.run(values, context)
        start = time.perf_counter_ns()
        values.update(zip(self.outputs, self.workload.run_on_device(inputs, targets), strict=True))
        if context.stopwatch:
            context.stopwatch.device_ns += time.perf_counter_ns() - start


def _fingerprint(parameter: Array | None) -> Hashable:
    return None if parameter is None else (parameter.shape, parameter.tobytes())


class PlanCache:
    """The plans of one part."""

    def __init__(
        self, part: Part, valid: ValidSubgraph, constants: Facts, backend: Backend, half: bool
    ) -> None:
        self.part = part
        self._valid = valid
        self._constants = constants
        self._backend = backend
        self._half = half
        self._account = budget.current_account()
        self._plans: dict[Hashable, Plan] = {}
        self._clock = count(1)
        self._compiling = new_lock()

    def run(self, values: Values, context: RunContext) -> None:
        """Reads the part's inputs from `values`, and adds its outputs."""
        self.plan_for(values, context).run(values, context)

    def plan_for(self, values: Values, context: RunContext) -> Plan:
        shapes = {i: None if (array := values[i]) is None else array.shape for i in self.part.data}
        parameters = {i: values[i] for i in self.part.parameters} if self.part.parameters else {}
        return self.plan(shapes, parameters, context)

    def plan(
        self, shapes: Mapping[int, Shape | None], parameters: Values, context: RunContext
    ) -> Plan:
        key = (*shapes.values(), *map(_fingerprint, parameters.values()))
        plan = self._plans.get(key)
        if plan is None:
            # Locked only here, so that runs of other shapes go on meanwhile.
            with context.compiling(), self._compiling, budget.charging(self._account):
                plan = self._plans.get(key) or self._compile_in_room(shapes, parameters)
                if key not in self._plans and len(self._plans) >= MAX_PLANS:
                    del self._plans[min(self._plans, key=lambda old: self._plans[old].last_use)]
                self._plans[key] = plan
        plan.last_use = next(self._clock)
        return plan

    def _compile_in_room(self, shapes: Mapping[int, Shape | None], parameters: Values) -> Plan:
        """Where memory is short, the plans for other shapes give way."""
        try:
            return self._compile(shapes, parameters)
        except OverMemoryLimit:
            if not self._plans:
                raise
        self._plans = {}
        return self._compile(shapes, parameters)

    @rare_collections()
    def _compile(self, shapes: Mapping[int, Shape | None], parameters: Values) -> Plan:
        operations = self._valid.subgraph.operations
        facts = self._constants.about(
            [i for p in self.part.operations for i in operations[p].inputs]
        )
        facts.shapes.update(shapes)
        facts.learn({i: None if each is None else each.copy() for i, each in parameters.items()})
        lowering = Lowering(self._valid, facts)
        nodes = tuple(
            node
            for position in self.part.operations
            for node in lowering.nodes(position, self._valid.resolve(position, facts))
        )
        tensors = lowering.tensors
        sources = {tensors[i]: i for i in self.part.data if i in tensors and i not in facts.values}
        outputs = tuple(index for index in self.part.outputs if tensors[index].size)
        empty = {index: tensors[index] for index in self.part.outputs if not tensors[index].size}
        results = tuple(tensors[index] for index in outputs)
        offered = tuple(offered_to(self._backend, nodes))
        graph = simplify(Graph(tuple(sources), offered, results, self._half))
        graph = fuse_patterns(graph, lambda node: self._backend.refusal(node) is None)
        if self._valid.variables:
            read = {sources[each]: each for each in graph.inputs}
            written = dict(zip(outputs, results, strict=True))
            graph = replace(graph, variables=(*self._device_variables(read, written),))
        size = len(graph.nodes) * budget.OBJECT_BYTES + total_bytes(results)
        size += sum(each.nbytes for each in parameters.values() if each is not None)
        charge = budget.Charge(size, "the outputs of a run")
        workload = self._workload(graph) if outputs else None
        inputs = tuple(sources[tensor] for tensor in graph.inputs)
        is_guessed = any(node.op == "OPAQUE" for node in nodes)
        certain = tuple(None if is_guessed else tensor.shape for tensor in results)
        return Plan(workload, inputs, outputs, empty, self.part.operations, certain, charge)

    def _device_variables(
        self, inputs: Mapping[Any, Tensor], outputs: Mapping[Any, Tensor]
    ) -> Iterator[Variable]:
        """Given a graph's inputs and outputs by operand index."""
        for old_index, new_index in self._valid.variables:
            old, new = (
                each if each and stays_on_device(each.dtype, each.shape) else None
                for each in (inputs.get(old_index), outputs.get(new_index))
            )
            if old and new and (old.dtype, old.shape) != (new.dtype, new.shape):
                yield from (Variable(old, None), Variable(None, new))
            elif old or new:
                yield Variable(old, new)

    def _workload(self, graph: Graph) -> Workload:
        if refused := first_refusal(self._backend, graph.nodes):
            node, reason = refused
            cause = DriverError(ErrorStatus.GENERAL_FAILURE, reason)
            raise CompileFailure(self.part.backend, (node.origin,), cause)
        try:
            size = self._backend.uncharged_weight_copies * constant_bytes(graph)
            with budget.Charge(size, "the weights, while they are compiled"):
                return self._backend.compile(graph)
        except OverLimit:
            raise
        except Exception as error:
            cause = as_driver_error(error)
            raise CompileFailure(self.part.backend, self.part.operations, cause) from error
