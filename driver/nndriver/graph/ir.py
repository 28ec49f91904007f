"""Tensors, nodes and graphs. Images are NHWC, padding is explicit, and activations are nodes."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from nndriver.model.types import Array, Shape

_Attributes = TypeVar("_Attributes")


@dataclass(frozen=True)
class Quantization:
    """A stored q stands for (q - zero_point) * scale."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int | None = None
    """The axis with one scale for each index. None means one scale in all."""

    @property
    def scale(self) -> float:
        (scale,) = self.scales
        return scale


@dataclass(frozen=True, eq=False)
class Tensor:
    """Dense and row-major. Tensors compare by identity."""

    dtype: np.dtype[Any]
    shape: Shape
    """(-1,) for an output of an OPAQUE node, whose shape only a run can tell."""
    quantization: Quantization | None = None
    data: Array | None = field(default=None, repr=False)
    """The value, if this is a constant."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def scale(self) -> float:
        assert self.quantization is not None
        return self.quantization.scale

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point if self.quantization else 0


OMITTED = Tensor(np.dtype(np.float32), (0,), data=np.zeros(0, np.float32))
"""Stands in a node's inputs for an optional one that is left out."""


@dataclass(frozen=True, eq=False)
class Node:
    """One operation of a graph. `attributes` is a class of `nndriver.operators.attributes`."""

    op: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attributes: object = None
    origin: int = 0
    """The position of the model's operation that this node comes from."""
    late: bool = False
    """Only in support queries: shapes and attributes arrive at run time, and are not set."""

    @property
    def output(self) -> Tensor:
        (output,) = self.outputs
        return output

    def attributes_as(self, kind: type[_Attributes]) -> _Attributes:
        assert isinstance(self.attributes, kind)
        return self.attributes


@dataclass(frozen=True)
class Variable:
    """An input and an output of a graph that are one variable's value before and after a run.

    They have one type and shape. A graph that only reads it, or only writes it, has just one.
    """

    old: Tensor | None
    new: Tensor | None


@dataclass(frozen=True)
class Graph:
    """Nodes in execution order. Each output is written by a node and is not empty."""

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]
    allows_half: bool = False
    """Float32 values inside the graph may be kept as float16. Sums stay in float32."""
    variables: tuple[Variable, ...] = ()
    """Those that a stream keeps on the device. A backend may ignore this."""

    def consumers(self) -> defaultdict[Tensor, list[Node]]:
        """For each tensor, the distinct nodes that read it."""
        readers: defaultdict[Tensor, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                readers[tensor].append(node)
        return readers
