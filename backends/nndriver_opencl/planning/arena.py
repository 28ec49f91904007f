"""Gives offsets in one arena to blocks whose lifetimes are known."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nndriver_opencl.targets.hardware import ALIGNMENT

_Ranges = list[int]
"""Bytes that are taken: a start, an end, the next start, and so on."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Block:
    """Bytes that are in use from one step to another, both included."""

    size: int
    first_step: int
    last_step: int


def plan_arena(blocks: Sequence[Block]) -> list[int]:
    """Largest first, each in the lowest gap that is free for its whole life.

    Time is a binary tree of spans, so that a block consults a few of those and not every block.
    """
    offsets = [0] * len(blocks)
    leaves = 1 << max((each.last_step for each in blocks), default=0).bit_length()
    throughout: defaultdict[int, _Ranges] = defaultdict(list)
    at_some_time: defaultdict[int, _Ranges] = defaultdict(list)
    for index in sorted(range(len(blocks)), key=lambda each: -blocks[each].size):
        block = blocks[index]
        first, last = leaves + block.first_step, leaves + block.last_step
        inside = [*_spans_between(first, last)]
        around = {leaf >> level for leaf in (first, last) for level in range(leaves.bit_length())}
        taken = [at_some_time[span] for span in inside] + [throughout[span] for span in around]
        start = offsets[index] = _lowest_gap([*filter(None, taken)], block.size)
        for ranges in (
            *(throughout[span] for span in inside),
            *(at_some_time[span] for span in around.union(inside)),
        ):
            _take(ranges, start, start + aligned(block.size))
    return offsets


def _spans_between(first: int, last: int) -> Iterator[int]:
    """The fewest that hold just these leaves. The halves of span n are 2n and 2n + 1."""
    while first <= last:
        if first % 2:
            yield first
        if not last % 2:
            yield last
        first, last = (first + 1) // 2, (last - 1) // 2


def _lowest_gap(taken: list[_Ranges], size: int) -> int:
    offset, tried = 0, -1
    while size and offset != tried:
        tried = offset
        for ranges in taken:
            after = bisect_right(ranges, offset)
            if after % 2 or (after < len(ranges) and ranges[after] < offset + size):
                offset = ranges[after | 1]
    return offset


def _take(ranges: _Ranges, start: int, end: int) -> None:
    low, high = bisect_left(ranges, start), bisect_right(ranges, end)
    ranges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)
