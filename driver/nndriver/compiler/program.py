"""A subgraph with each operation on a backend: constants folded, the rest cut into parts."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nndriver.backend.contract import DeviceTensor, RowPlaces
from nndriver.backend.discovery import Backends
from nndriver.backend.residency import InPlace, Resident, Room, on_host
from nndriver.budget import Charge
from nndriver.compiler.context import RunContext
from nndriver.compiler.control_flow import Callee, ControlStep
from nndriver.compiler.partition import partition
from nndriver.compiler.plans import CompileFailure, Plan, PlanCache, Values
from nndriver.errors import OverLimit
from nndriver.graph.lowering import dequantized
from nndriver.graph.validation import ValidSubgraph
from nndriver.model.subgraph import Subgraph
from nndriver.model.types import Array, Shape, is_known

_FACT_BYTES = 256

Run = Callable[[Sequence[Array], RunContext], list[Array]]
BoundReplay = Callable[[Sequence[Array], RunContext, Sequence[RowPlaces]], list[Any]]
"""It also takes places for the rows of its first outputs, as in `Workload.writes_rows`."""


class Replay(NamedTuple):
    """A run with nothing left to look up."""

    shapes: list[Shape | None]
    """Of the inputs that it is for."""
    run: Run
    sole_plan: Plan | None
    """If one plan gives every output, at shapes that are fixed."""

    def bound(
        self,
        subgraph: Subgraph,
        inputs: Sequence[DeviceTensor | None],
        targets: Sequence[DeviceTensor | None],
    ) -> BoundReplay | None:
        """As `Workload.bind`, in the subgraph's order. None unless the run can be in place."""
        plan = self.sole_plan
        if plan is None or plan.workload is None:
            return None
        if all(each is None for each in (*inputs, *targets)):
            return lambda arrays, context, _: self.run(arrays, context)
        if not plan.updates_in_place:
            return None
        held = dict(zip(subgraph.inputs, inputs, strict=True))
        placed = dict(zip(subgraph.outputs, targets, strict=True))
        run = plan.workload.bind([*map(held.get, plan.inputs)], [*map(placed.get, plan.outputs)])
        sources = _positions(_without(plan.inputs, held), _without(subgraph.inputs, held))
        results = _positions(_without(subgraph.outputs, placed), _without(plan.outputs, placed))
        writes_rows = plan.workload.writes_rows and len({*results}) == len(results)

        def reordered(
            arrays: Sequence[Array], context: RunContext, places: Sequence[RowPlaces]
        ) -> list[Any]:
            arrays = [arrays[position] for position in sources]
            if places and writes_rows:
                outputs = run(arrays, dict(zip(results, places, strict=False)))
            else:
                outputs = run(arrays)
            return [outputs[position] for position in results]

        return reordered


def _without(indexes: Sequence[int], tensors: Mapping[int, DeviceTensor | None]) -> list[int]:
    return [index for index in indexes if tensors.get(index) is None]


def _positions(indexes: Sequence[int], among: Sequence[int]) -> list[int]:
    places = {index: position for position, index in enumerate(among)}
    return [places[index] for index in indexes]


class Program:
    def __init__(
        self,
        valid: ValidSubgraph,
        backends: Backends,
        placement: list[str],
        callees: Mapping[int, Sequence[Callee]],
        input_shapes: Mapping[int, Shape | None],
        half: bool,
    ) -> None:
        """`input_shapes` are those that every run of this program will have."""
        self._valid = valid
        self._backends = backends
        self._placement = placement
        self._callees = callees
        self._constants = valid.constants()
        self._charge = Charge(
            (len(valid.subgraph.operands) + len(placement)) * _FACT_BYTES, "the model"
        )
        self.static = self._constants.copy()
        """What holds for every run."""
        for index in valid.subgraph.inputs:
            if is_known(shape := valid.subgraph.operands[index].shape):
                self.static.shapes[index] = shape
                if 0 in shape:
                    self._learn({index: np.empty(shape, valid.subgraph.operands[index].type.dtype)})
        self.static.shapes.update(input_shapes)
        self._steps = self._cut(set(range(len(placement))) - self._fold_constants(), half)
        self._constant_outputs = {
            index: self._constants.values[index]
            for index in valid.subgraph.outputs
            if index in self._constants.values
        }

    def compile_expected(self) -> Replay | None:
        """Compiles now for the shapes that are fixed or likely, so that the first run is quick.

        It gives a replay where the inputs' shapes alone decide every plan.
        """
        facts, _ = self._valid.likely(self.static)
        plans = []
        for step in self._steps:
            part = step.part
            if (
                not isinstance(step, PlanCache)
                or part.parameters
                or not all(index in facts.shapes for index in part.data)
            ):
                continue
            try:
                likely = {index: facts.shapes[index] for index in part.data}
                plans.append(step.plan(likely, {}, RunContext()))
            except (CompileFailure, OverLimit):
                # A guess may be stale, so only real shapes count against a backend.
                if all(index in self.static.shapes for index in part.data):
                    raise
        shapes = [facts.shapes.get(index) for index in self._valid.subgraph.inputs]
        is_decided = len(plans) == len(self._steps) and not any(map(self._runs_alone, plans[:-1]))
        if not is_decided or None in shapes:
            return None
        gives_all = len(plans) == 1 and {*self._valid.subgraph.outputs} <= {*plans[0].outputs}
        sole_plan = plans[0] if gives_all else None
        is_fixed = sole_plan and None not in sole_plan.shapes
        return Replay(shapes, self._replayer(plans, sole_plan), sole_plan if is_fixed else None)

    def run(
        self,
        inputs: Sequence[Array | None],
        context: RunContext,
        plans: Sequence[Plan] | None = None,
    ) -> list[Array]:
        subgraph = self._valid.subgraph
        values = dict(zip(subgraph.inputs, inputs, strict=True))
        for step in plans or self._steps:
            step.run(values, context)
        for index, constant in self._constant_outputs.items():
            values[index] = constant.copy()
        return [array for index in subgraph.outputs if (array := values[index]) is not None]

    def run_on_device(
        self,
        inputs: Sequence[Resident | None],
        room: Room,
        in_place: InPlace | None,
        context: RunContext,
    ) -> list[Resident]:
        subgraph = self._valid.subgraph
        values: dict[int, Any] = dict(zip(subgraph.inputs, inputs, strict=True))
        values.update((index, each.copy()) for index, each in self._constant_outputs.items())
        for step in self._steps:
            part, is_plan = step.part, isinstance(step, PlanCache)
            for index in values.keys() & {*part.parameters, *(() if is_plan else part.data)}:
                values[index] = on_host(values[index])  # The driver itself reads these.
            if isinstance(step, PlanCache):
                plan = step.plan_for(values, context)
                is_last = step is self._steps[-1]
                targets = self._targets(plan, values, room, in_place if is_last else None)
                plan.run_on_device(values, targets, context)
            else:
                step.run(values, context)
        return [value for index in subgraph.outputs if (value := values[index]) is not None]

    def _targets(
        self, plan: Plan, values: Mapping[int, Any], room: Room, in_place: InPlace | None
    ) -> list[DeviceTensor | None]:
        """Where on a device each of the plan's outputs goes."""
        subgraph = self._valid.subgraph
        positions = subgraph.output_positions
        coming = {
            index: shape
            for index, shape in zip(plan.outputs, plan.shapes, strict=True)
            if index in positions and is_known(shape)
        }
        if in_place and plan.updates_in_place:
            shapes = coming | {index: each.shape for index, each in plan.empty_outputs.items()}
            outputs = [
                np.broadcast_to(np.zeros((), subgraph.operands[index].type.dtype), shapes[index])
                if index in shapes
                else values[index]
                for index in subgraph.outputs
            ]
            targets = in_place(outputs, [positions[index] for index in coming])
        else:
            targets = {positions[index]: room(positions[index], coming[index]) for index in coming}
        return [targets[positions[index]] if index in coming else None for index in plan.outputs]

    def _runs_alone(self, plan: Plan) -> bool:
        binding = self._valid.bindings[plan.operations[0]]
        return binding is not None and binding.operator.runs_alone

    def _replayer(self, plans: list[Plan], plan: Plan | None) -> Run:
        if plan is None or plan.workload is None:
            return partial(self.run, plans=plans)
        subgraph, run = self._valid.subgraph, plan.workload.run_within
        if (plan.inputs, plan.outputs) == (subgraph.inputs, subgraph.outputs):
            return run
        sources = _positions(plan.inputs, subgraph.inputs)
        targets = _positions(subgraph.outputs, plan.outputs)

        def reordered(inputs: Sequence[Array], context: RunContext) -> list[Array]:
            results = run([inputs[position] for position in sources], context)
            return [results[position] for position in targets]

        return reordered

    def _cut(self, positions: set[int], half: bool) -> list[PlanCache | ControlStep]:
        return [
            ControlStep(part, self._valid, callees, self._constants.values)
            if (callees := self._callees.get(part.operations[0]))
            else PlanCache(part, self._valid, self._constants, self._backends[part.backend], half)
            for part in partition(self._valid, self._placement, positions, self._constants.shapes)
            if part.outputs
        ]

    def _fold_constants(self) -> set[int]:
        """Runs once, on their own backends, the operations that no input's values reach."""
        constant = set(self._constants.shapes)
        folded: set[int] = set()
        pending: set[int] = set()
        for position, binding in enumerate(self._valid.bindings):
            assert binding is not None
            parameters = {index for _, index in binding.parameters}
            if any(index not in self._constants.shapes for index in parameters & constant):
                self._evaluate(pending)
            resolved = self._valid.resolve(position, self.static)
            if resolved is None or binding.operator.runs_alone or not parameters <= constant:
                continue
            if binding.operator.reads_only_shapes:
                self._learn({binding.outputs[0]: self._valid.shape_value(position, self.static)})
            elif (weights := dequantized(binding, self._valid.subgraph)) is not None:
                self._learn({binding.outputs[0]: weights})
            elif constant.issuperset(index for _, index in binding.data):
                pending.add(position)
            else:
                continue
            constant.update(binding.outputs)
            folded.add(position)
        self._evaluate(pending)
        return folded

    def _evaluate(self, positions: set[int]) -> None:
        values: Values = {}
        for step in self._cut(positions, half=False) if positions else ():
            step.run(values, RunContext())
        self._learn(values)
        positions.clear()

    def _learn(self, values: Values) -> None:
        size = sum(each.nbytes for each in values.values() if each is not None)
        self._charge.add(size, "the constants that are worked out from the model")
        self._constants.learn(values)
        self.static.learn(values)
