"""The limits on how large a model is, checked before any work that grows with it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from nndriver import limits
from nndriver.budget import OBJECT_BYTES
from nndriver.errors import require


class Extent(NamedTuple):
    """The counts by which the limits measure a model."""

    operations: int
    operands: int
    subgraphs: int = 1
    nesting: int = 0

    def check(self) -> None:
        for name, amount in self._asdict().items():
            limits.check(name, amount, f"the model's {name}")

    @property
    def nbytes(self) -> int:
        return (self.operations + self.operands + self.subgraphs) * OBJECT_BYTES


Describe = Callable[[int], tuple[Extent, Iterable[int]]]
"""Given a subgraph's index, its own extent and the index of each subgraph that it calls."""


def called_extent(first: int, describe: Describe) -> Extent:
    """The extent of a subgraph with its callees, each counted once for every call of it."""
    return _visit(first, describe, {}, ())


def _visit(
    index: int, describe: Describe, known: dict[int, Extent], callers: tuple[int, ...]
) -> Extent:
    if index not in known:
        require(index not in callers, "its subgraphs nest without end")
        limits.check("nesting", len(callers), "the model's nesting")
        own, callees = describe(index)
        inner = [_visit(each, describe, known, (*callers, index)) for each in callees]
        known[index] = Extent(
            own.operations + sum(each.operations for each in inner),
            own.operands + sum(each.operands for each in inner),
            1 + sum(each.subgraphs for each in inner),
            max((each.nesting + 1 for each in inner), default=0),
        )
        known[index].check()
    return known[index]
