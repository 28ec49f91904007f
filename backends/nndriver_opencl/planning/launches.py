"""Which kernels share a launch, and which of them must wait for which."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby

from nndriver.graph.ir import Tensor
from nndriver_opencl.kernels.frames import kind_of, most_bindings, most_table_words
from nndriver_opencl.kernels.syntax import ceil_div
from nndriver_opencl.kernels.writer import FAULT, Binding, Kernel, VariableBuffer

_MOST_STEPS = 512
_MOST_TABLE_WORDS = 14_000  # The steps must fit 64 KiB of constant memory.
_MOST_BINDINGS = 480  # Each may need a pointer among the kernel's arguments.
_OTHER_PARAMETER_BYTES = 128
# Long programs save launches, and short ones can be built side by side.
_PROGRAMS, _FEWEST_STAGES, _MOST_STAGES = 3, 8, 16
_REPEATS_WORTH_ONE_PROGRAM = 4
"""Steps for each stage. Parts of such a run would each have to build the same stages."""

_Range = tuple[int, int]


def share_launches(
    kernels: Sequence[Kernel], offsets: Mapping[Tensor, int], fewest: bool
) -> Iterator[tuple[list[Kernel], list[list[int]]]]:
    """Each launch's kernels, and if it is persistent what each of those awaits.

    `fewest` takes no account of the time to build.
    """
    for persistent, run in groupby(kernels, lambda kernel: kernel.target.hardware.persistent):
        if persistent:
            for steps in _split(list(run), fewest):
                yield from _with_tables_that_fit(steps, offsets)
        else:
            yield from (([kernel], []) for kernel in run)


def _split(run: list[Kernel], fewest: bool) -> Iterator[list[Kernel]]:
    distinct = len(set(map(kind_of, run)))
    programs = min(ceil_div(distinct, _FEWEST_STAGES), _PROGRAMS)
    programs = max(programs, ceil_div(distinct, _MOST_STAGES))
    repeats = len(run) >= _REPEATS_WORTH_ONE_PROGRAM * distinct and distinct <= 2 * _MOST_STAGES
    most = ceil_div(distinct, 1 if fewest or repeats else programs)
    pointers = (run[0].target.hardware.parameter_bytes - _OTHER_PARAMETER_BYTES) // 8
    room = min(pointers, most_bindings(run), _MOST_BINDINGS)
    steps: list[Kernel] = []
    kinds: set[Hashable] = set()
    bindings: set[Binding] = set()
    for kernel in run:
        kind, own = kind_of(kernel), set(kernel.bindings.values())
        if steps and (
            len(steps) == _MOST_STEPS
            or len(kinds) + (kind not in kinds) > most
            or len(bindings) + len(own - bindings) > room
        ):
            yield steps
            steps, kinds, bindings = [], set(), set()
        steps.append(kernel)
        kinds.add(kind)
        bindings |= own
    yield steps


def _with_tables_that_fit(
    steps: list[Kernel], offsets: Mapping[Tensor, int]
) -> Iterator[tuple[list[Kernel], list[list[int]]]]:
    awaited = _awaited_steps(steps, offsets)
    # Each awaited step needs a thread to watch it.
    if len(steps) == 1 or (
        most_table_words(steps, awaited) <= _MOST_TABLE_WORDS
        and max(map(len, awaited)) <= steps[0].group_size
    ):
        yield steps, awaited
    else:
        yield from _with_tables_that_fit(steps[: len(steps) // 2], offsets)
        yield from _with_tables_that_fit(steps[len(steps) // 2 :], offsets)


def _ranges(kernel: Kernel, offsets: Mapping[Tensor, int]) -> dict[Tensor, _Range]:
    """The bytes that it touches and that may change. Variables count as lying below the arena."""
    ranges = {}
    for each, parameter in zip(kernel.arguments, kernel.parameters, strict=True):
        if isinstance(variable := kernel.bindings.get(each), VariableBuffer):
            ranges[each] = -variable.number - 1, -variable.number
        elif parameter.buffer == "arena" and each is not FAULT:
            ranges[each] = offsets[each], offsets[each] + each.nbytes
    return ranges


def _awaited_steps(steps: Sequence[Kernel], offsets: Mapping[Tensor, int]) -> list[list[int]]:
    """For each, the earlier steps that touch bytes that it writes or write bytes that it touches,
    less those that the others already await. One that writes a variable also awaits any fault.
    """
    touched = [_ranges(step, offsets) for step in steps]

    def writes_into(writer: int, other: int) -> bool:
        start, end = touched[writer][steps[writer].output]
        return any(low < end and start < high for low, high in touched[other].values())

    awaited: list[list[int]] = []
    over_before: list[set[int]] = []
    for number, step in enumerate(steps):
        awaited.append([])
        over: set[int] = set()
        for earlier in reversed(range(number)):
            if earlier not in over and (
                writes_into(earlier, number)
                or writes_into(number, earlier)
                or (steps[earlier].faults and step.output in step.bindings)
            ):
                awaited[-1].append(earlier)
                over |= {earlier, *over_before[earlier]}
        over_before.append(over)
    return awaited
