"""A plan's launches, with their arguments set for one arena."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyopencl as cl

from nndriver_opencl.kernels.frames import COUNTER_BYTES
from nndriver_opencl.planning.plan import Launch

Interval = tuple[int, int]
"""A start and an end, in nanoseconds."""

_RUN, _COUNTERS, _TIMES, _FIRST, _LAST = range(2, 7)


def _zeros(context: cl.Context, size: int) -> cl.Buffer:
    return cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(size, np.uint8))


class LoneLaunch:
    def __init__(self, launch: Launch, kernel: cl.Kernel) -> None:
        self._kernel = kernel
        self._sizes = (launch.groups * launch.group_size,), (launch.group_size,)
        for position, offset in enumerate(launch.arguments, start=2):
            kernel.set_arg(position, np.uint32(offset))

    def enqueue(self, queue: cl.CommandQueue, stepwise: bool) -> list[cl.Event]:
        return [cl.enqueue_nd_range_kernel(queue, self._kernel, *self._sizes)]

    def measure(self, queue: cl.CommandQueue, stepwise: bool) -> list[Interval]:
        events = self.enqueue(queue, stepwise)
        queue.finish()
        return [(event.profile.start, event.profile.end) for event in events]


class PersistentLaunch(LoneLaunch):
    def __init__(self, launch: Launch, kernel: cl.Kernel) -> None:
        super().__init__(launch, kernel)
        self._launch = launch
        self._run = np.zeros(1, np.uint32)
        self._counters = _zeros(kernel.context, len(launch.awaited) * COUNTER_BYTES)
        kernel.set_arg(_COUNTERS, self._counters)
        kernel.set_arg(_TIMES, None)
        self._select(0, len(launch.awaited))

    def enqueue(self, queue: cl.CommandQueue, stepwise: bool) -> list[cl.Event]:
        """`stepwise` launches each step alone, so that no group waits for another."""
        self._run += 1
        self._kernel.set_arg(_RUN, self._run)
        if not stepwise:
            return super().enqueue(queue, stepwise)
        events = []
        for step in range(len(self._launch.awaited)):
            self._select(step, step + 1)
            events += super().enqueue(queue, stepwise)
        self._select(0, len(self._launch.awaited))
        return events

    def measure(self, queue: cl.CommandQueue, stepwise: bool) -> list[Interval]:
        """By the device's own clock, which each group reads at its start and after each step."""
        if stepwise:
            return super().measure(queue, stepwise)
        times = np.zeros((len(self._launch.awaited) + 1, self._launch.groups), np.uint32)
        buffer = _zeros(queue.context, times.nbytes)
        self._kernel.set_arg(_TIMES, buffer)
        ((start, _),) = super().measure(queue, stepwise)
        self._kernel.set_arg(_TIMES, None)
        cl.enqueue_copy(queue, times, buffer)
        elapsed = (times - times[0, 0]).view(np.int32)  # The clock wraps.
        elapsed = np.where(times, elapsed - elapsed[0].min(), 0)
        ends = [start + int(row.max()) for row in elapsed[1:]]
        return [
            (min(max((ends[each] for each in awaited), default=start), end), end)
            for awaited, end in zip(self._launch.awaited, ends, strict=True)
        ]

    def _select(self, first: int, last: int) -> None:
        self._kernel.set_arg(_FIRST, np.uint32(first))
        self._kernel.set_arg(_LAST, np.uint32(last))


def bind(
    launches: list[Launch],
    programs: Mapping[str, cl.Program],
    arena: cl.Buffer,
    constants: cl.Buffer,
) -> Iterator[LoneLaunch]:
    for launch in launches:
        kernel = cl.Kernel(programs[launch.source], launch.name)
        kernel.set_arg(0, arena)
        kernel.set_arg(1, constants)
        yield (PersistentLaunch if launch.awaited else LoneLaunch)(launch, kernel)
