"""Follows a tensor back through rearrangements, so that one transpose can replace them all."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.patterns.matching import Dataflow, scaling
from nndriver.model.types import Shape
from nndriver.operators.attributes import Transpose

Loop = tuple[int, int]
"""An extent above 1, and the stride in the source. A stride of 0 repeats elements."""
_MAX_STEPS = 16


@dataclass(frozen=True)
class View:
    """A number times the source's elements, in the order in which nested loops visit them."""

    source: Tensor
    loops: tuple[Loop, ...]
    factor: float = 1.0

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tensor, ((tensor.size, 1),) if tensor.size > 1 else ())

    @classmethod
    def traced(cls, flow: Dataflow, tensor: Tensor, scales: bool) -> "View":
        """As far back as it goes. With `scales`, also through products with a number."""
        steps: list[Node] = []
        while len(steps) < _MAX_STEPS and (node := flow.producers.get(tensor)):
            scaled = scaling(node) if scales else None
            tiles = node.op in ("TILE", "CONCATENATION") and len(set(node.inputs)) == 1
            if not (scaled or tiles or node.op in ("RESHAPE", "TRANSPOSE")):
                break
            steps.append(node)
            tensor = scaled[0] if scaled else node.inputs[0]
        view = cls.of(tensor)
        for node in reversed(steps):
            view = view.after(node) or cls.of(node.output)
        return view

    def axes(self, shape: Shape) -> list[list[Loop]] | None:
        """The loops of each axis, or None if an axis would end in the middle of a step."""
        axes: list[list[Loop]] = []
        rest = list(reversed(self.loops))
        for wanted in shape:
            axes.append([])
            while wanted > 1:
                extent, stride = rest.pop()
                if extent > wanted and extent % wanted == 0:
                    rest.append((extent // wanted, stride))
                    extent, stride = wanted, stride * (extent // wanted)
                if wanted % extent:
                    return None
                axes[-1].append((extent, stride))
                wanted //= extent
        return axes

    def with_axes(self, axes: Iterable[Sequence[Loop]]) -> "View":
        loops: list[Loop] = []
        for extent, stride in chain(*axes):
            continues = loops and loops[-1][1] == extent * stride
            loops.append((loops.pop()[0] * extent if continues else extent, stride))
        return replace(self, loops=tuple(loops))

    def tiled(self, shape: Shape, whole: Shape) -> "View | None":
        """Repeats a view of that shape until it fills `whole`, which may have more axes."""
        shape = (1,) * (len(whole) - len(shape)) + shape
        if (axes := self.axes(shape)) is None:
            return None
        times = (extent // part for extent, part in zip(whole, shape, strict=True))
        pairs = zip(times, axes, strict=True)
        return self.with_axes([(count, 0), *axis] if count > 1 else axis for count, axis in pairs)

    @property
    def repeats(self) -> bool:
        return any(stride == 0 for _, stride in self.loops)

    def built(self, build: NodeBuilder, shape: Shape) -> Tensor:
        """The elements, without the factor, of a view that repeats none."""
        assert math.prod(shape) == self.source.size
        data = self.source
        if len(self.loops) > 1:
            stored = sorted(self.loops, key=lambda loop: -loop[1])
            data = build.reshape(data, [extent for extent, _ in stored])
            data = build.transpose(data, [stored.index(loop) for loop in self.loops])
        return build.reshape(data, shape)

    def after(self, node: Node) -> "View | None":
        """The view of a node's result, if this is the view of its input."""
        if scaled := scaling(node):
            return replace(self, factor=self.factor * scaled[1])
        if node.op == "RESHAPE":
            return self
        if node.op != "TRANSPOSE":
            return self.tiled(node.inputs[0].shape, node.output.shape)
        axes, order = self.axes(node.inputs[0].shape), node.attributes_as(Transpose).permutation
        return None if axes is None else self.with_axes(axes[axis] for axis in order)
