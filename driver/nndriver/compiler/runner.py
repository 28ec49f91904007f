"""Runs one subgraph, and moves operations to the next backend when one fails to compile them."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

from nndriver import budget
from nndriver.backend.discovery import Backends
from nndriver.backend.residency import Resident, Room, on_host
from nndriver.compiler import support
from nndriver.compiler.plans import MAX_PLANS, CompileFailure, Stopwatch
from nndriver.compiler.program import Program, Replay
from nndriver.errors import DriverError
from nndriver.graph.validation import Facts, ValidSubgraph
from nndriver.model.types import Array, Shape, is_known

InputShapes = tuple[Shape | None, ...]

_Result = TypeVar("_Result")


class Runner:
    def __init__(
        self,
        valid: ValidSubgraph,
        backends: Backends,
        warn: Callable[[str], None],
        half: bool = False,
    ) -> None:
        self._valid = valid
        self._backends = backends
        self._warn = warn
        self._half = half
        self._account = budget.current_account()
        self._failures: support.Failures = {}
        self._lock = threading.Lock()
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
        self._programs = self._new_programs()
        self.replay: Replay | None = None
        self.static: Facts = self._compile_expected(tuple(each.default_shape for each in inputs))
        """What holds for every run."""

    def run(self, inputs: Sequence[Array | None], stopwatch: Stopwatch | None) -> list[Array]:
        given, replay = [None if each is None else each.shape for each in inputs], self.replay
        if replay and stopwatch is None and given == replay.shapes:
            return replay.run(inputs)  # type: ignore[arg-type]  # Each has a shape.
        return self._in_program(given, lambda program: program.run(inputs, stopwatch))

    def run_on_device(
        self, inputs: Sequence[Resident | None], room: Room, stopwatch: Stopwatch | None
    ) -> Sequence[Resident]:
        """An output comes back as an array where it has no room, or could not be written there."""
        if stopwatch and stopwatch.per_kernel:
            return self.run([None if each is None else on_host(each) for each in inputs], stopwatch)
        given = [None if each is None else each.shape for each in inputs]
        return self._in_program(given, lambda each: each.run_on_device(inputs, room, stopwatch))

    def _in_program(self, given: list[Shape | None], run: Callable[[Program], _Result]) -> _Result:
        shapes = tuple(given) if self._follows_shapes else ()
        while True:  # Each failure strikes a backend from an operation, so this ends.
            programs = self._programs
            try:
                return run(programs(shapes))
            except CompileFailure as failure:
                with self._lock:
                    if self._programs is programs:
                        self._fall_back(failure)

    def _compile_expected(self, likely: InputShapes) -> Facts:
        while True:
            try:
                program = self._programs(())
                if not self._follows_shapes:
                    self.replay = program.compile_expected()
                elif None not in likely and self._valid.likely_shapes_fit():
                    self.replay = self._programs(likely).compile_expected()
                return program.static
            except CompileFailure as failure:
                self._fall_back(failure)

    def _new_programs(self) -> Callable[[InputShapes], Program]:
        # It holds no reference to the runner, so that dropping a model frees its memory at once.
        valid, backends, placement, callees, half = (
            self._valid,
            self._backends,
            self.placement,
            self._callees,
            self._half,
        )

        account = self._account

        @lru_cache(MAX_PLANS)
        def program(shapes: InputShapes) -> Program:
            fixed = dict(zip(valid.subgraph.inputs, shapes, strict=False))
            with budget.charging(account):
                return Program(valid, backends, placement, callees, fixed, half)

        return program

    def _fall_back(self, failure: CompileFailure) -> None:
        reason = f"failed to compile: {failure.cause}"
        failures = self._failures | {(each, failure.backend): reason for each in failure.operations}
        try:
            self.placement = support.place(self._valid, self._backends, failures)
        except DriverError as error:
            raise DriverError(failure.cause.status, error.message) from failure
        self._failures, self._programs, self.replay = failures, self._new_programs(), None
        takers = ", ".join(dict.fromkeys(self.placement[each] for each in failure.operations))
        self._warn(
            f"{failure.backend} failed to compile {len(failure.operations)} operation(s), "
            f"which now run on {takers}: {failure.cause}"
        )
