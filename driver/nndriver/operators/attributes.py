"""The typed attributes of graph nodes. Pairs are (height, width); axes are never negative."""

from dataclasses import dataclass

Pair = tuple[int, int]


@dataclass(frozen=True)
class Clamp:
    """CLAMP. The bounds are real values, and may be infinite."""

    low: float
    high: float


@dataclass(frozen=True)
class Window:
    """Convolutions and pools."""

    size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    """Padding at the top and the left. The output's shape implies the rest."""


@dataclass(frozen=True)
class Reduce:
    axes: tuple[int, ...]
    """Ascending and distinct."""


@dataclass(frozen=True)
class Softmax:
    axis: int
    beta: float


@dataclass(frozen=True)
class Axis:
    axis: int


@dataclass(frozen=True)
class Pad:
    before: tuple[int, ...]
    """For each axis. The output's shape implies the padding after."""
    value: float | None = None
    """As stored. None is the value of the node's second input, or without one, a real zero."""


@dataclass(frozen=True)
class Transpose:
    permutation: tuple[int, ...]


@dataclass(frozen=True)
class Blocks:
    """Operators that move blocks between space and depth or batch."""

    size: tuple[int, ...]
    """For each spatial axis."""
    before: tuple[int, ...] = ()
    """What is cropped from, or padded to, the start of each spatial axis."""
