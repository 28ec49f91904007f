"""ANeuralNetworksExecution and ANeuralNetworksBurst."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from queue import SimpleQueue
from typing import Any

from nndriver.errors import DriverError, ErrorStatus, as_driver_error, located, require
from nndriver.hal.execution import IBurst, IPreparedModel
from nndriver.hal.ndk.compilation import Compilation, deadline_after
from nndriver.hal.ndk.plan import Step
from nndriver.hal.ndk.results import NeuralNetworksError, require_state, with_result_code
from nndriver.hal.ndk.run import Run, Tensor
from nndriver.hal.ndk.tensors import Region, byte_size, bytes_of
from nndriver.hal.types import ExecutionConfig, ExecutionResult, Memory, Operand, Request, Timing
from nndriver.model.types import Array

_ALIGNMENT = 64


class DurationCode(IntEnum):
    DURATION_ON_HARDWARE = 0
    DURATION_IN_DRIVER = 1


class Burst:
    """Keeps a burst open on each driver of a compilation, for one execution at a time."""

    def __init__(self, compilation: Compilation) -> None:
        compilation._finished()
        self._compilation = compilation
        self._in_use = threading.Lock()
        self._opened: dict[IPreparedModel, IBurst] = {}

    def _of(self, prepared: IPreparedModel) -> IBurst:
        if prepared not in self._opened:
            self._opened[prepared] = prepared.configureExecutionBurst()
        return self._opened[prepared]


@dataclass(frozen=True)
class _Argument:
    place: Array | Region | None
    """The app's own bytes, or shared memory, or nothing for one that is omitted."""
    dimensions: list[int]


class Execution:
    def __init__(self, compilation: Compilation) -> None:
        self._steps = compilation._finished()
        self._compilation = compilation
        self._graph = compilation._model._graph
        self._arguments: dict[int, _Argument] = {}
        self._config = ExecutionConfig()
        self._timeout_ns = 0
        self._is_reusable = self._has_started = False
        self._running = threading.Lock()
        self._staged: dict[int, Region] = {}
        self._scratch: dict[int, Memory] = {}
        self._dimensions: list[list[int]] = []
        self._timing = Timing()

    def setInput(self, index: int, buffer: Any, dimensions: Sequence[int] = ()) -> None:
        """The buffer is read at each computation. None omits an optional input."""
        with self._setting("input", index) as (number, operand):
            place = None if buffer is None else bytes_of(buffer, operand)
            self._arguments[number] = _argument(operand, place, dimensions, is_input=True)

    def setOutput(self, index: int, buffer: Any, dimensions: Sequence[int] = ()) -> None:
        """None discards the output."""
        with self._setting("output", index) as (number, operand):
            place = None if buffer is None else bytes_of(buffer, operand)
            require(place is None or place.flags.writeable, "the buffer is read-only")
            self._arguments[number] = _argument(operand, place, dimensions, is_input=False)

    def setInputFromMemory(
        self, index: int, memory: Memory, offset: int, length: int, dimensions: Sequence[int] = ()
    ) -> None:
        with self._setting("input", index) as (number, operand):
            place = Region(memory, offset, length)
            self._arguments[number] = _argument(operand, place, dimensions, is_input=True)

    def setOutputFromMemory(
        self, index: int, memory: Memory, offset: int, length: int, dimensions: Sequence[int] = ()
    ) -> None:
        with self._setting("output", index) as (number, operand):
            place = Region(memory, offset, length)
            self._arguments[number] = _argument(operand, place, dimensions, is_input=False)

    def setReusable(self, reusable: bool) -> None:
        self._check_open()
        self._is_reusable = reusable

    @with_result_code()
    def setMeasureTiming(self, measure: bool) -> None:
        self._check_open()
        self._compilation._check_one_device("timing")
        self._config.measureTiming = measure

    @with_result_code()
    def setTimeout(self, duration: int) -> None:
        self._check_open()
        self._compilation._check_timeout(duration)
        self._timeout_ns = duration

    @with_result_code()
    def setLoopTimeout(self, duration: int) -> None:
        self._check_open()
        require(duration >= 0, "a duration cannot be negative")
        longest = IPreparedModel.MAXIMUM_LOOP_TIMEOUT_DURATION_NS
        self._config.loopTimeoutDurationNs = min(duration, longest)

    @with_result_code()
    def compute(self) -> None:
        self._start()
        self._compute(deadline_after(self._timeout_ns), None)

    @with_result_code()
    def burstCompute(self, burst: Burst) -> None:
        require(burst._compilation is self._compilation, "the burst is another compilation's")
        require_state(burst._in_use.acquire(blocking=False), "the burst is in use")
        try:
            self._start()
            self._compute(deadline_after(self._timeout_ns), burst)
        finally:
            burst._in_use.release()

    @with_result_code()
    def startCompute(self, dependencies: Sequence[Future[Any]] = ()) -> Future[None]:
        """Computes on another thread, once every dependency has a result."""
        self._start()
        deadline, awaited = deadline_after(self._timeout_ns), list(dependencies)
        event: Future[None] = Future()
        event.set_running_or_notify_cancel()

        def work() -> None:
            try:
                self._compute(deadline, None, awaited)
            except Exception as cause:
                error = as_driver_error(cause)
                event.set_exception(NeuralNetworksError(error.status, error.message))
            else:
                event.set_result(None)

        threading.Thread(target=work, name="nndriver-execution", daemon=True).start()
        return event

    @with_result_code()
    def getOutputOperandDimensions(self, index: int) -> list[int]:
        """Also after OUTPUT_INSUFFICIENT_SIZE."""
        self._check_computed()
        require(0 <= index < len(self._dimensions), f"output {index} does not exist")
        return list(self._dimensions[index])

    @with_result_code()
    def getDuration(self, durationCode: int) -> int | None:
        """Nanoseconds, or None if it was not measured."""
        self._check_computed()
        require(durationCode in tuple(DurationCode), f"unknown duration code {durationCode!r}")
        duration = (self._timing.timeOnDeviceNs, self._timing.timeInDriverNs)[durationCode]
        return None if duration < 0 else duration

    @contextmanager
    def _setting(self, role: str, index: int) -> Iterator[tuple[int, Operand]]:
        self._check_open()
        listed = self._graph.inputIndexes if role == "input" else self._graph.outputIndexes
        with with_result_code():
            require(0 <= index < len(listed), f"{role} {index} does not exist")
        require_state(listed[index] not in self._arguments, f"{role} {index} is already set")
        with with_result_code(), located(f"{role} {index}"):
            yield listed[index], self._graph.operands[listed[index]]

    def _check_open(self) -> None:
        require_state(not self._has_started, "the execution has started")

    def _check_computed(self) -> None:
        require_state(self._dimensions, "the execution has not been computed")

    def _start(self) -> None:
        """`_compute` must follow."""
        graph = self._graph
        for role, listed in (("input", graph.inputIndexes), ("output", graph.outputIndexes)):
            for index, number in enumerate(listed):
                require(number in self._arguments, f"{role} {index} is not set")
        require_state(self._is_reusable or not self._has_started, "the execution is not reusable")
        require_state(self._running.acquire(blocking=False), "the execution is running")
        self._has_started, self._dimensions = True, []

    def _compute(
        self, deadline_ns: int, burst: Burst | None, awaited: Sequence[Future[Any]] = ()
    ) -> None:
        def call(step: Step, request: Request, on_cpu: bool) -> ExecutionResult:
            prepared = (None if on_cpu else step.prepared) or step.on_cpu
            if burst is not None and isinstance(prepared, IPreparedModel):
                return burst._of(prepared).executeSynchronouslyWithConfig(
                    request, [-1] * len(request.pools), self._config, deadline_ns
                )
            return prepared.executeSynchronouslyWithConfig(request, self._config, deadline_ns)

        try:
            _await(awaited)
            given, may_fall_back = self._in_shared_memory(), self._compilation._may_fall_back
            run = Run(self._graph.operands, given, self._scratch, call, may_fall_back)
            for step in self._steps:
                run.step(step)
            self._deliver(run, given)
        finally:
            self._running.release()

    def _in_shared_memory(self) -> dict[int, Tensor]:
        places = {number: each.place for number, each in self._arguments.items()}
        own = {n: p for n, p in places.items() if p is not None and not isinstance(p, Region)}
        if own and not self._staged:
            rooms = [(each.size // _ALIGNMENT + 1) * _ALIGNMENT for each in own.values()]
            memory, offset = Memory(sum(rooms)), 0
            for (number, place), room in zip(own.items(), rooms, strict=True):
                self._staged[number] = Region(memory, offset, place.size)
                offset += room
        for number in own.keys() & self._graph.inputIndexes:
            self._staged[number].array[:] = own[number]
        regions = {n: p for n, p in places.items() if isinstance(p, Region)} | self._staged
        return {n: Tensor(region, self._arguments[n].dimensions) for n, region in regions.items()}

    def _deliver(self, run: Run, given: dict[int, Tensor]) -> None:
        outputs = {number: run.tensors[number] for number in self._graph.outputIndexes}
        self._dimensions, self._timing = [each.dimensions for each in outputs.values()], Timing()
        for index, (number, output) in enumerate(outputs.items()):
            if number in given and output.region.length > given[number].region.length:
                raise DriverError(
                    ErrorStatus.OUTPUT_INSUFFICIENT_SIZE,
                    f"output {index} comes out as {output.dimensions}, "
                    f"and has only {given[number].region.length} bytes",
                )
        for number, output in outputs.items():
            place = self._arguments[number].place
            if place is not None and not isinstance(place, Region):
                place[: output.region.length] = output.region.array
        self._timing = run.timing


def _argument(
    operand: Operand, place: Array | Region | None, given: Sequence[int], *, is_input: bool
) -> _Argument:
    stated, dimensions = operand.dimensions, list(given) or operand.dimensions
    is_scalar = not stated and byte_size(operand, ()) is not None
    if stated or is_scalar:
        require(
            len(dimensions) == len(stated)
            and all(own in (0, extent) for own, extent in zip(stated, dimensions, strict=True)),
            f"dimensions {dimensions} do not fit the model's {stated}",
        )
    require(min(dimensions, default=0) >= 0, f"dimensions {dimensions} are negative")
    if place is not None:
        length = place.length if isinstance(place, Region) else place.size
        wanted = byte_size(operand, dimensions)
        require(wanted is not None or not is_input, "its dimensions are not fully known")
        require(wanted in (None, length), f"it takes {wanted} bytes, not {length}")
    return _Argument(place, dimensions)


def _await(dependencies: Sequence[Future[Any]]) -> None:
    """`concurrent.futures.wait` would miss a cancellation."""
    done: SimpleQueue[Future[Any]] = SimpleQueue()
    for each in dependencies:
        each.add_done_callback(done.put)
    for _ in dependencies:
        if (each := done.get()).cancelled() or each.exception():
            raise DriverError(ErrorStatus.GENERAL_FAILURE, "a dependency has failed")
