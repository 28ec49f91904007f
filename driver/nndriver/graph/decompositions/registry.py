"""What a decomposition is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import Node, Tensor

Expansion = Callable[[NodeBuilder, Node], Tensor | Sequence[Tensor]]
"""Gives a tensor for each output, with its elements in order, in any shape."""


@dataclass(frozen=True)
class Decomposition:
    expand: Expansion
    into: tuple[str, ...]
    """Every op but RESHAPE that it may use. While shapes are late, backends are asked of these."""
    applies: Callable[[Node], bool]


DECOMPOSITIONS: dict[str, list[Decomposition]] = {}


def decomposes(
    *ops: str, into: Sequence[str], when: Callable[[Node], bool] = lambda node: True
) -> Callable[[Expansion], Expansion]:
    """The first registered decomposition that applies is used."""

    def register(expand: Expansion) -> Expansion:
        for op in ops:
            DECOMPOSITIONS.setdefault(op, []).append(Decomposition(expand, tuple(into), when))
        return expand

    return register
