"""Gives offsets in one arena to blocks whose lifetimes are known."""

from collections.abc import Sequence
from dataclasses import dataclass

ALIGNMENT = 128


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Block:
    size: int
    first_step: int
    last_step: int


def plan_arena(blocks: Sequence[Block]) -> list[int]:
    """Largest first, each in the lowest gap that is free for its whole life."""
    offsets = [0] * len(blocks)
    placed: list[int] = []
    for index in sorted(range(len(blocks)), key=lambda each: -blocks[each].size):
        block, offset = blocks[index], 0
        alive = (
            other
            for other in placed
            if blocks[other].first_step <= block.last_step
            and block.first_step <= blocks[other].last_step
        )
        for other in sorted(alive, key=offsets.__getitem__):
            if offset + block.size <= offsets[other]:
                break
            offset = max(offset, offsets[other] + aligned(blocks[other].size))
        offsets[index] = offset
        placed.append(index)
    return offsets
