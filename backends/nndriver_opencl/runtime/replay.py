"""A plan's launches, with their arguments set for one arena and its weights."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyopencl as cl

from nndriver.backend.weights import Block, StoredWeight
from nndriver.model.types import Array
from nndriver_opencl.kernels.frames import counter_bytes
from nndriver_opencl.planning.plan import Launch
from nndriver_opencl.runtime.enqueue import launcher
from nndriver_opencl.targets.hardware import ALIGNMENT

Interval = tuple[int, int]
"""A start and an end, in nanoseconds."""

Weights = Sequence[StoredWeight[cl.Buffer]]

_RUN, _COUNTERS, _TIMES, _FIRST, _LAST = range(2, 7)
INPUTS, OUTPUTS, _BOUND = 7, 10, 13
"""Positions of arguments. A transfer has three: its tensors, its signals and its numbers."""


def _zeros(context: cl.Context, size: int) -> cl.Buffer:
    return cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(size, np.uint8))


_Source = Block[cl.Buffer] | int
"""A block of the weight store, or a position among the variables' buffers, which each run gives."""


def _places(launch: Launch, weights: Weights) -> list[tuple[_Source, int]]:
    """Where each of its bindings lies, with the offset in units of ALIGNMENT."""
    return [
        (weights[n].block, weights[n].offset // ALIGNMENT)
        if n < len(weights)
        else (n - len(weights), 0)
        for n in launch.bindings
    ]


def _sources(places: list[tuple[_Source, int]]) -> list[_Source]:
    return list(dict.fromkeys(source for source, _ in places))


def with_places(constants: Array, launches: list[Launch], weights: Weights) -> Array:
    """A plan's constants, with the tables that tell its persistent kernels where bindings lie."""
    filled = constants.copy()
    for launch in launches:
        if launch.awaited and (places := _places(launch, weights)):
            sources = _sources(places)
            table = np.ndarray((len(places), 2), np.uint32, filled, launch.places_offset)
            table[...] = [(sources.index(source), offset) for source, offset in places]
    return filled


class LoneLaunch:
    """A kernel that is launched by itself."""

    def __init__(
        self, launch: Launch, kernel: cl.Kernel, weights: Weights, queue: cl.CommandQueue
    ) -> None:
        self.kernel = kernel
        self._start = launcher(queue, kernel, launch.groups, launch.group_size)
        self.sizes = (launch.groups * launch.group_size,), (launch.group_size,)
        self._variable_arguments: dict[int, int] = {}
        self._bind(launch, _places(launch, weights))

    def _bind(self, launch: Launch, places: list[tuple[_Source, int]]) -> None:
        for position, (source, _) in enumerate(places, start=2):
            self._bind_buffer(position, source)
        bound = (offset for _, offset in places)
        for position, offset in enumerate(launch.arguments, start=2 + len(places)):
            self._bind_number(position, next(bound) if offset is None else offset)

    def _bind_number(self, position: int, number: int) -> None:
        self.bind_bytes(position, int(number).to_bytes(4, sys.byteorder))

    def bind_bytes(self, position: int, value: bytes) -> None:
        # `set_arg` takes 13 µs to find out that it has been given no buffer, by C++ exceptions.
        self.kernel._set_arg_buf(position, value)  # type: ignore[attr-defined]

    def _bind_buffer(self, position: int, source: _Source | None) -> None:
        if isinstance(source, int):
            self._variable_arguments[position] = source
        else:
            self.kernel.set_arg(position, None if source is None else source.buffer)

    def bind_variables(self, buffers: Sequence[cl.Buffer]) -> None:
        for position, number in self._variable_arguments.items():
            self.kernel.set_arg(position, buffers[number])

    def enqueue(self, stepwise: bool) -> None:
        self._enqueue_by(self._start, stepwise)

    def _enqueue_by(self, start: Callable[[], object], stepwise: bool) -> None:
        start()

    def measure(self, queue: cl.CommandQueue, stepwise: bool) -> list[Interval]:
        """On a queue that profiles."""
        events: list[cl.Event] = []
        start = partial(cl.enqueue_nd_range_kernel, queue, self.kernel, *self.sizes)
        self._enqueue_by(lambda: events.append(start()), stepwise)
        queue.finish()
        return [(event.profile.start, event.profile.end) for event in events]


class PersistentLaunch(LoneLaunch):
    """Many steps in one kernel."""

    def _bind(self, launch: Launch, places: list[tuple[_Source, int]]) -> None:
        kernel, self._launch = self.kernel, launch
        self._run = 0
        self.count_run()
        self._counters = _zeros(kernel.context, counter_bytes(len(launch.awaited)))
        kernel.set_arg(_COUNTERS, self._counters)
        kernel.set_arg(_TIMES, None)
        self._select(0, len(launch.awaited))
        for position in (INPUTS, OUTPUTS):
            kernel.set_arg(position, None)
            kernel.set_arg(position + 1, None)
            self.bind_bytes(position + 2, bytes(16))
        if sources := _sources(places):
            # A driver tracks every buffer of every launch, so each argument not in use is null.
            needs_blocks = len(sources) > 1 or isinstance(sources[0], int)
            given = iter([sources[0], *(sources if needs_blocks else [])])
            for position in range(_BOUND, _BOUND + 1 + len(places)):
                self._bind_buffer(position, next(given, None))

    def count_run(self) -> None:
        """After each, so that the next has nothing to set before it starts."""
        self._run = (self._run + 1) % 2**32
        self._bind_number(_RUN, self._run)

    def _enqueue_by(self, start: Callable[[], object], stepwise: bool) -> None:
        """`stepwise` launches each step alone, so that no group waits for another."""
        if stepwise:
            for step in range(len(self._launch.awaited)):
                self._select(step, step + 1)
                start()
            self._select(0, len(self._launch.awaited))
        else:
            start()
        self.count_run()

    def measure(self, queue: cl.CommandQueue, stepwise: bool) -> list[Interval]:
        """By the device's own clock, which each group reads at its start and after each step."""
        if stepwise:
            return super().measure(queue, stepwise)
        times = np.zeros((len(self._launch.awaited) + 1, self._launch.groups), np.uint32)
        buffer = _zeros(queue.context, times.nbytes)
        self.kernel.set_arg(_TIMES, buffer)
        ((start, _),) = super().measure(queue, stepwise)
        self.kernel.set_arg(_TIMES, None)
        cl.enqueue_copy(queue, times, buffer)
        elapsed = (times - times[0, 0]).view(np.int32)  # The clock wraps.
        elapsed = np.where(times, elapsed - elapsed[0].min(), 0)
        ends = [start + int(row.max()) for row in elapsed[1:]]
        return [
            (min(max((ends[each] for each in awaited), default=start), end), end)
            for awaited, end in zip(self._launch.awaited, ends, strict=True)
        ]

    def _select(self, first: int, last: int) -> None:
        self._bind_number(_FIRST, first)
        self._bind_number(_LAST, last)


def bind(
    launches: list[Launch],
    programs: Mapping[str, cl.Program],
    queue: cl.CommandQueue,
    arena: cl.Buffer,
    constants: cl.Buffer,
    weights: Weights,
) -> Iterator[LoneLaunch]:
    for launch in launches:
        kernel = cl.Kernel(programs[launch.source], launch.name)
        kernel.set_arg(0, arena)
        kernel.set_arg(1, constants)
        kind = PersistentLaunch if launch.awaited else LoneLaunch
        yield kind(launch, kernel, weights, queue)
