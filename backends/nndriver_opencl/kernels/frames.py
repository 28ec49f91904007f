"""Whole programs: a frame round one kernel, or round many that run in one launch."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, count

from nndriver.graph.ir import Tensor
from nndriver_opencl.kernels.rendering import render
from nndriver_opencl.kernels.syntax import ceil_div
from nndriver_opencl.kernels.writer import FAULT, Binding, Kernel
from nndriver_opencl.targets.hardware import ALIGNMENT, Hardware

PERSISTENT_NAME = "persistent_kernel"
_COUNTER_BYTES = 128
"""A cache line for each step, so that those who await one do not slow those who finish another."""
VECTOR_BYTES, PIECE_BYTES, SIGNAL_BYTES = 16, 2**14, 64
"""What a thread and a group move to or from the host at once, and the room for a piece's signal."""
LATE_INPUTS = 2
"""A bit of `stalled`: the host was too slow to copy the inputs, which is no fault of the kernel."""
PLACE_BYTES = 8
"""For each binding of a persistent kernel: its block's number, and its offset / ALIGNMENT."""
_SETTING = re.compile(r"SETTING\((-?\d+)\)")
_LINE_BYTES, _LEAST_PREFETCHED_BYTES, _MOST_PREFETCHED_BYTES = 128, 2**17, 12 * 2**20
_MOST_TRIES = 2**18  # About 0.1 s on an H100, and thousands of times the longest step.
_MOST_HOST_TRIES = 2**13  # About 15 ms, so that the groups that await the inputs give up later.


def counter_bytes(steps: int) -> int:
    """For a persistent kernel. Two more counters are for its inputs and its outputs."""
    return (steps + 2) * _COUNTER_BYTES


def kind_of(kernel: Kernel) -> Hashable:
    """Steps of one kind share a stage, which spares build time. Quantized layers seldom have the
    same scales, so the settings in which they differ move to the table of steps.
    """
    return _SETTING.sub("", kernel.stage), kernel.groups, kernel.parameters


def bindings_of(steps: Sequence[Kernel]) -> list[Binding]:
    """The distinct weights and variables of one launch, in the order of their numbers in it."""
    return list(dict.fromkeys(each for kernel in steps for each in kernel.bindings.values()))


def lone_source(kernel: Kernel, fault_offset: int | None = None) -> str:
    """It takes the arena, the constants, each binding's buffer, and then each argument's offset in
    units of ALIGNMENT. Given where FAULT lies, it does nothing once that is set.
    """
    return render(
        "lone_kernel",
        kernel=kernel,
        hardware=kernel.target.hardware,
        alignment=ALIGNMENT,
        fault_offset=fault_offset,
    )


def most_bindings(steps: Sequence[Kernel]) -> int:
    """For which the steps' local arrays leave room, beside a few bytes that prefetches take."""
    arrays = 32 * max(sum(_local_lengths(each)) for each in steps)
    return (steps[0].target.hardware.local_bytes - arrays - 512) // PLACE_BYTES


def most_table_words(steps: Sequence[Kernel], awaited: Sequence[Sequence[int]]) -> int:
    """A bound on the length of a persistent kernel's tables of steps."""
    pairs = zip(steps, awaited, strict=True)
    return sum(9 + 2 * len(a) + len(k.arguments) + k.stage.count("SETTING(") for k, a in pairs)


def persistent_source(
    steps: Sequence[Kernel],
    awaited: Sequence[Sequence[int]],
    offsets: Mapping[Tensor, int],
    places_offset: int,
    hardware: Hardware,
) -> str:
    """`awaited` gives for each step the earlier ones that must be over before it starts.

    Where the weights lie stays out of the source, since it depends on what else is in the store.
    The kernel reads that from the constants, at `places_offset`.
    """
    groups = hardware.resident_groups
    numbers = {binding: number for number, binding in enumerate(bindings_of(steps))}
    kinds: dict[Hashable, list[Kernel]] = {}
    for kernel in steps:
        kinds.setdefault(kind_of(kernel), []).append(kernel)
    varying = {kind: _varying_settings(alike) for kind, alike in kinds.items()}
    # Each step starts at the first group that the last one left idle, and so is ready the soonest.
    dealt = accumulate((kernel.groups for kernel in steps), initial=0)
    table = []
    for kernel, earlier, tiles_before in zip(steps, awaited, dealt, strict=False):
        kind, settings = kind_of(kernel), _SETTING.findall(kernel.stage)
        row = [list(kinds).index(kind), kernel.groups, -tiles_before % groups]
        row += [len(earlier), *(n for i in earlier for n in (i, min(steps[i].groups, groups)))]
        row += [
            numbers[kernel.bindings[each]]
            if each in kernel.bindings
            else offsets[each] // ALIGNMENT
            for each in kernel.arguments
        ]
        row += [int(settings[places[0]]) % 2**32 for places in varying[kind]]
        table.append([len(row) + 1, *row])
    return render(
        "persistent_kernel",
        name=PERSISTENT_NAME,
        hardware=hardware,
        stages=[_reading_settings(alike[0], varying[kind]) for kind, alike in kinds.items()],
        table=table,
        prefetches=_prefetches(steps, numbers) if hardware.has_ptx else [],
        binding_count=len(numbers),
        writes_variables=any(kernel.output in kernel.bindings for kernel in steps),
        places_offset=places_offset,
        local_starts=_local_starts,
        scratch_length=max(len(numbers) // 4 + 1, *(sum(_local_lengths(each)) for each in steps)),
        alignment=ALIGNMENT,
        counter_stride=_COUNTER_BYTES // 4,
        stalled_offset=offsets[FAULT] + 4,
        most_tries=_MOST_TRIES,
        most_host_tries=_MOST_HOST_TRIES,
        late_inputs=LATE_INPUTS,
        piece_vectors=PIECE_BYTES // VECTOR_BYTES,
        signal_stride=SIGNAL_BYTES // 4,
    )


def _prefetches(
    steps: Sequence[Kernel], numbers: Mapping[Binding, int]
) -> list[list[tuple[int, int]]]:
    """For each step, the two largest bindings of the next that are worth bringing into the L2
    cache, with their lines. Empty if there are none at all.
    """
    nothing, pairs = (0, 0), []
    for kernel in steps[1:]:
        # Others, such as gathers and patches, may touch only a little of what they are given.
        reads_all = kernel.group.anchor is not None and kernel.output not in kernel.bindings
        found = [
            (numbers[binding], tensor.nbytes // _LINE_BYTES)
            for tensor, binding in kernel.bindings.items()
            if reads_all and _LEAST_PREFETCHED_BYTES <= tensor.nbytes <= _MOST_PREFETCHED_BYTES
        ]
        pairs.append(sorted([*found, nothing, nothing], key=lambda each: -each[1])[:2])
    is_any = any(first != nothing for first, _ in pairs)
    return [*pairs, [nothing, nothing]] if is_any else []


def _varying_settings(alike: list[Kernel]) -> list[list[int]]:
    """The places of the settings that differ, together where they always have one value."""
    places: dict[tuple[str, ...], list[int]] = {}
    for place, values in enumerate(zip(*(_SETTING.findall(k.stage) for k in alike), strict=True)):
        if len(set(values)) > 1:
            places.setdefault(values, []).append(place)
    return list(places.values())


def _reading_settings(kernel: Kernel, varying: list[list[int]]) -> Kernel:
    reads = {place: f"settings[{n}]" for n, places in enumerate(varying) for place in places}
    places = count()
    stage = _SETTING.sub(lambda found: reads.get(next(places), found[0]), kernel.stage)
    return replace(kernel, stage=stage)


def _local_lengths(kernel: Kernel) -> list[int]:
    """In units of 32 bytes, which is the widest element."""
    lengths = []
    for kind, length in kernel.local_arrays.values():
        width = int(re.sub(r"\D", "", kind) or 1)
        lengths.append(ceil_div(length * width * (8 if "long" in kind else 4), 32))
    return lengths


def _local_starts(kernel: Kernel) -> list[tuple[str, int]]:
    kinds = (kind for kind, _ in kernel.local_arrays.values())
    return list(zip(kinds, accumulate(_local_lengths(kernel), initial=0), strict=False))
