"""Which kernels share a launch, and which of them must wait for which."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from nndriver.graph.ir import Tensor
from nndriver_opencl.codegen.syntax import ceil_div
from nndriver_opencl.codegen.writer import FAULT, Kernel

_MOST_STEPS = 100  # Their table must fit 64 KiB of constant memory.
_MOST_STAGES = 8
"""Distinct ones in a program. More would save launches, and leave fewer to build in parallel."""


def share_launches(kernels: Sequence[Kernel]) -> Iterator[list[Kernel]]:
    for persistent, run in groupby(kernels, lambda kernel: kernel.target.hardware.persistent):
        if persistent:
            yield from _split_evenly(list(run))
        else:
            yield from ([kernel] for kernel in run)


def _split_evenly(run: list[Kernel]) -> Iterator[list[Kernel]]:
    distinct = len({kernel.stage for kernel in run})
    most = ceil_div(distinct, ceil_div(distinct, _MOST_STAGES))
    steps: list[Kernel] = []
    for kernel in run:
        if len(steps) == _MOST_STEPS or len({each.stage for each in (*steps, kernel)}) > most:
            yield steps
            steps = []
        steps.append(kernel)
    yield steps


def awaited_steps(steps: Sequence[Kernel], offsets: Mapping[Tensor, int]) -> list[list[int]]:
    """For each, the earlier steps that touch bytes that it writes or write bytes that it touches,
    less those that the others already await.
    """

    def writes_into(writer: Kernel, other: Kernel) -> bool:
        start, size = offsets[writer.output], writer.output.nbytes
        return any(
            offsets[each] < start + size and start < offsets[each] + each.nbytes
            for each in other.arguments
            if each.data is None and each is not FAULT
        )

    awaited: list[list[int]] = []
    over_before: list[set[int]] = []
    for number, step in enumerate(steps):
        awaited.append([])
        over: set[int] = set()
        for earlier in reversed(range(number)):
            other = steps[earlier]
            if earlier not in over and (writes_into(other, step) or writes_into(step, other)):
                awaited[-1].append(earlier)
                over |= {earlier, *over_before[earlier]}
        over_before.append(over)
    return awaited
