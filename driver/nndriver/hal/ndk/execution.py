"""ANeuralNetworksExecution and ANeuralNetworksBurst."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import IntEnum
from queue import SimpleQueue
from typing import Any

from nndriver.errors import DriverError, ErrorStatus, as_driver_error, located, require
from nndriver.hal.execution import IBurst, IPreparedModel
from nndriver.hal.ndk.compilation import Compilation, deadline_after
from nndriver.hal.ndk.plan import Step
from nndriver.hal.ndk.run import Run, Tensor
from nndriver.hal.ndk.tensors import Region, bytes_of
from nndriver.hal.types import ExecutionConfig, ExecutionResult, Memory, Request, Timing
from nndriver.model.types import Array
from nndriver.ndk_rules.compilation import side
from nndriver.ndk_rules.execution import ExecutionBuilder
from nndriver.ndk_rules.operands import shape_of
from nndriver.ndk_rules.results import NeuralNetworksError, require_state, with_result_code

_ALIGNMENT = 64


class DurationCode(IntEnum):
    DURATION_ON_HARDWARE = 0
    DURATION_IN_DRIVER = 1


class Burst:
    """Keeps a burst open on each driver of a compilation, for one execution at a time."""

    def __init__(self, compilation: Compilation) -> None:
        compilation._builder.check_finished()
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
        self._builder = ExecutionBuilder(compilation._builder)
        self._compilation = compilation
        self._graph = compilation._model._whole.main
        self._arguments: dict[int, _Argument] = {}
        self._running = threading.Lock()
        self._staged: dict[int, Region] = {}
        self._scratch: dict[int, Memory] = {}
        self._dimensions: list[list[int]] = []
        self._timing = Timing()

    @with_result_code()
    def setInput(self, index: int, buffer: Any, dimensions: Sequence[int] = ()) -> None:
        """The buffer is read at each computation. None omits an optional input."""
        self._set(True, index, self._bytes_of(True, index, buffer), dimensions)

    @with_result_code()
    def setOutput(self, index: int, buffer: Any, dimensions: Sequence[int] = ()) -> None:
        """None discards the output."""
        place = self._bytes_of(False, index, buffer)
        require(place is None or place.flags.writeable, f"output {index}: the buffer is read-only")
        self._set(False, index, place, dimensions)

    @with_result_code()
    def setInputFromMemory(
        self, index: int, memory: Memory, offset: int, length: int, dimensions: Sequence[int] = ()
    ) -> None:
        self._set(True, index, Region(memory, offset, length), dimensions)

    @with_result_code()
    def setOutputFromMemory(
        self, index: int, memory: Memory, offset: int, length: int, dimensions: Sequence[int] = ()
    ) -> None:
        self._set(False, index, Region(memory, offset, length), dimensions)

    def setReusable(self, reusable: bool) -> None:
        self._builder.set_reusable(reusable)

    @with_result_code()
    def setMeasureTiming(self, measure: bool) -> None:
        self._builder.set_measure_timing(measure)

    @with_result_code()
    def setTimeout(self, duration: int) -> None:
        self._builder.set_timeout(duration)

    @with_result_code()
    def setLoopTimeout(self, duration: int) -> None:
        self._builder.set_loop_timeout(duration)

    @with_result_code()
    def compute(self) -> None:
        self._start()
        self._compute(deadline_after(self._builder.timeout_ns), None)

    @with_result_code()
    def burstCompute(self, burst: Burst) -> None:
        require(burst._compilation is self._compilation, "the burst is another compilation's")
        require_state(burst._in_use.acquire(blocking=False), "the burst is in use")
        try:
            self._start()
            self._compute(deadline_after(self._builder.timeout_ns), burst)
        finally:
            burst._in_use.release()

    @with_result_code()
    def startCompute(self, dependencies: Sequence[Future[Any]] = ()) -> Future[None]:
        """Computes on another thread, once every dependency has a result."""
        self._start()
        deadline, awaited = deadline_after(self._builder.timeout_ns), list(dependencies)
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

    def _bytes_of(self, is_input: bool, index: int, buffer: Any) -> Array | None:
        dtype = self._builder.unset_operand(is_input, index).type.dtype
        with located(f"{side(is_input)} {index}"):
            return None if buffer is None else bytes_of(buffer, dtype)

    def _set(
        self, is_input: bool, index: int, place: Array | Region | None, dimensions: Sequence[int]
    ) -> None:
        length = None if place is None else len(place.array if isinstance(place, Region) else place)
        self._builder.set_argument(is_input, index, shape_of(list(dimensions)), length)
        number = (self._graph.inputIndexes if is_input else self._graph.outputIndexes)[index]
        accepted = self._builder.arguments[is_input, index]
        self._arguments[number] = _Argument(place, accepted.dimensions)

    def _check_computed(self) -> None:
        require_state(self._dimensions, "the execution has not been computed")

    def _start(self) -> None:
        """`_compute` must follow."""
        self._builder.start()
        require_state(self._running.acquire(blocking=False), "the execution is running")
        self._dimensions = []

    def _compute(
        self, deadline_ns: int, burst: Burst | None, awaited: Sequence[Future[Any]] = ()
    ) -> None:
        loop_ns = self._builder.loop_timeout_ns
        config = ExecutionConfig(self._builder.is_timed, -1 if loop_ns is None else loop_ns)

        def call(step: Step, request: Request, on_cpu: bool) -> ExecutionResult:
            prepared = (None if on_cpu else step.prepared) or step.on_cpu
            if burst is not None and isinstance(prepared, IPreparedModel):
                return burst._of(prepared).executeSynchronouslyWithConfig(
                    request, [-1] * len(request.pools), config, deadline_ns
                )
            return prepared.executeSynchronouslyWithConfig(request, config, deadline_ns)

        try:
            _await(awaited)
            given, may_fall_back = self._in_shared_memory(), self._compilation._may_fall_back
            run = Run(self._graph.operands, given, self._scratch, call, may_fall_back)
            for step in self._compilation._steps:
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


def _await(dependencies: Sequence[Future[Any]]) -> None:
    """`concurrent.futures.wait` would miss a cancellation."""
    done: SimpleQueue[Future[Any]] = SimpleQueue()
    for each in dependencies:
        each.add_done_callback(done.put)
    for _ in dependencies:
        if (each := done.get()).cancelled() or each.exception():
            raise DriverError(ErrorStatus.GENERAL_FAILURE, "a dependency has failed")
