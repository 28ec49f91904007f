"""Runs one subgraph, and moves operations to the next backend when one fails to compile them."""

from collections.abc import Callable, Sequence
from typing import Any

from cachetools import LRUCache

from nndriver import budget
from nndriver.backend.discovery import Backends
from nndriver.backend.residency import InPlace, Room, on_host
from nndriver.compiler import support
from nndriver.compiler.context import RunContext
from nndriver.compiler.plans import MAX_PLANS, CompileFailure
from nndriver.compiler.program import Program, Replay
from nndriver.errors import DriverError
from nndriver.forking import new_lock
from nndriver.graph.validation import Facts, ValidSubgraph
from nndriver.model.types import Shape, is_known

InputShapes = tuple[Shape | None, ...]


class Runner:
    def __init__(
        self,
        valid: ValidSubgraph,
        backends: Backends,
        warn: Callable[[str], None],
        half: bool = False,
        declined: support.Failures | None = None,
    ) -> None:
        self._valid = valid
        self._backends = backends
        self._warn = warn
        self._half = half
        self._account = budget.current_account()
        self._failures: support.Failures = declined or {}
        self._lookup, self._building = new_lock(), new_lock()
        self.placement = support.place(valid, backends, self._failures)
        self._callees = {
            position: [Runner(callee, backends, warn, half) for callee in pair]
            for position, pair in valid.callees.items()
        }
        # Where shapes become values, a program for each set of input shapes folds them away.
        inputs = [valid.subgraph.operands[index] for index in valid.subgraph.inputs]
        self._follows_shapes = not all(is_known(each.shape) for each in inputs) and any(
            binding and binding.operator.reads_only_shapes for binding in valid.bindings
        )
        self._programs = LRUCache[InputShapes, Program](MAX_PLANS)
        self.replay: Replay | None = None
        self.static: Facts = self._compile_expected(tuple(each.default_shape for each in inputs))
        """What holds for every run."""

    def run(
        self,
        inputs: Sequence[Any],
        context: RunContext,
        room: Room | None = None,
        in_place: InPlace | None = None,
    ) -> list[Any]:
        """With `room`, inputs may be on a device, and an output goes there if it has room there."""
        given, replay = [None if each is None else each.shape for each in inputs], self.replay
        stopwatch = context.stopwatch
        if replay and room is None and stopwatch is None and given == replay.shapes:
            return replay.run(inputs, context)
        if room and stopwatch and stopwatch.per_kernel:  # Only runs from the host are profiled.
            inputs, room = [None if each is None else on_host(each) for each in inputs], None
        shapes = tuple(given) if self._follows_shapes else ()
        while True:  # Each failure strikes a backend from an operation, so this ends.
            failures = self._failures
            try:
                program = self._program(shapes, context)
                if room is None:
                    return program.run(inputs, context)
                return program.run_on_device(inputs, room, in_place, context)
            except CompileFailure as failure:
                with context.compiling(), self._building:
                    if self._failures is failures:
                        self._fall_back(failure)

    def _compile_expected(self, likely: InputShapes) -> Facts:
        while True:
            try:
                program = self._program((), RunContext())
                if not self._follows_shapes:
                    self.replay = program.compile_expected()
                elif None not in likely and self._valid.likely_shapes_fit():
                    self.replay = self._program(likely, RunContext()).compile_expected()
                return program.static
            except CompileFailure as failure:
                self._fall_back(failure)

    def _program(self, shapes: InputShapes, context: RunContext) -> Program:
        with self._lookup:
            if program := self._programs.get(shapes):
                return program
        with context.compiling(), self._building, budget.charging(self._account):
            with self._lookup:
                program = self._programs.get(shapes)
            fixed = dict(zip(self._valid.subgraph.inputs, shapes, strict=False))
            program = program or Program(
                self._valid, self._backends, self.placement, self._callees, fixed, self._half
            )
            with self._lookup:
                self._programs[shapes] = program
        return program

    def _fall_back(self, failure: CompileFailure) -> None:
        reason = f"failed to compile: {failure.cause}"
        failures = self._failures | {(each, failure.backend): reason for each in failure.operations}
        try:
            self.placement = support.place(self._valid, self._backends, failures)
        except DriverError as error:
            raise DriverError(failure.cause.status, error.message) from failure
        self._programs, self.replay = LRUCache(MAX_PLANS), None
        self._failures = failures
        takers = ", ".join(dict.fromkeys(self.placement[each] for each in failure.operations))
        self._warn(
            f"{failure.backend} failed to compile {len(failure.operations)} operation(s), "
            f"which now run on {takers}: {failure.cause}"
        )
