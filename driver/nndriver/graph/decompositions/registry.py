"""The table of decompositions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import Node, Tensor

Expansion = Callable[[NodeBuilder, Node], Tensor | Sequence[Tensor]]
"""Gives a tensor for each output, with its elements in order, in any shape."""


@dataclass(frozen=True)
class Decomposition:
    """A way to replace an operator with simpler nodes."""

    expand: Expansion
    into: tuple[str, ...]
    """The ops that it may emit, RESHAPE aside. While shapes are unknown, support is for these."""
    applies: Callable[[Node], bool]


DECOMPOSITIONS: dict[str, list[Decomposition]] = {}
"""For nodes that no backend sees."""
FALLBACKS: dict[str, Decomposition] = {}
"""For nodes that a backend is first offered whole."""


def decomposes(
    *ops: str, into: Sequence[str], when: Callable[[Node], bool] = lambda node: True
) -> Callable[[Expansion], Expansion]:
    """Registers a decomposition. Of those that apply to a node, the first is used."""

    def register(expand: Expansion) -> Expansion:
        for op in ops:
            DECOMPOSITIONS.setdefault(op, []).append(Decomposition(expand, tuple(into), when))
        return expand

    return register


def falls_back(op: str, into: Sequence[str]) -> Callable[[Expansion], Expansion]:
    """Registers the decomposition that a backend gets if it refuses the node itself."""

    def register(expand: Expansion) -> Expansion:
        FALLBACKS[op] = Decomposition(expand, tuple(into), lambda node: True)
        return expand

    return register
