"""Which kernels share a launch, and which of them must wait for which."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from nndriver.graph.ir import Tensor
from nndriver_opencl.kernels.frames import bindings_of, kind_of
from nndriver_opencl.kernels.syntax import ceil_div
from nndriver_opencl.kernels.writer import FAULT, Kernel

_MOST_STEPS = 80  # Their table must fit 64 KiB of constant memory.
_MOST_BINDINGS = 112  # Each may need a pointer among OpenCL's 1024 bytes of arguments.
# Long programs save launches, and short ones can be built side by side.
_PROGRAMS, _FEWEST_STAGES, _MOST_STAGES = 3, 8, 16


def share_launches(kernels: Sequence[Kernel], fewest: bool) -> Iterator[list[Kernel]]:
    """`fewest` takes no account of the time to build."""
    for persistent, run in groupby(kernels, lambda kernel: kernel.target.hardware.persistent):
        if persistent:
            yield from _split(list(run), fewest)
        else:
            yield from ([kernel] for kernel in run)


def _split(run: list[Kernel], fewest: bool) -> Iterator[list[Kernel]]:
    kinds = [kind_of(kernel) for kernel in run]
    distinct = len(set(kinds))
    programs = min(ceil_div(distinct, _FEWEST_STAGES), _PROGRAMS)
    most = ceil_div(distinct, 1 if fewest else max(programs, ceil_div(distinct, _MOST_STAGES)))
    start = 0
    for end in range(1, len(run)):
        if (
            end - start == _MOST_STEPS
            or len(set(kinds[start : end + 1])) > most
            or len(bindings_of(run[start : end + 1])) > _MOST_BINDINGS
        ):
            yield run[start:end]
            start = end
    yield run[start:]


def awaited_steps(steps: Sequence[Kernel], offsets: Mapping[Tensor, int]) -> list[list[int]]:
    """For each, the earlier steps that touch bytes that it writes or write bytes that it touches,
    less those that the others already await.
    """

    def writes_into(writer: Kernel, other: Kernel) -> bool:
        start, size = offsets[writer.output], writer.output.nbytes
        return any(
            offsets[each] < start + size and start < offsets[each] + each.nbytes
            for each, parameter in zip(other.arguments, other.parameters, strict=True)
            if parameter.buffer == "arena" and each is not FAULT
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
