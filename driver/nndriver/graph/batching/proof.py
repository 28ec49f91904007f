"""Shows, node by node, that a batched graph does to each row what the batch-1 graph does.

A tensor is either the same for all rows, or its elements lie as [outer, row, inner], where the
batch-1 tensor has [outer, inner]. A reshape moves nothing, and so keeps `outer`.
"""

import math
from collections.abc import Sequence

import numpy as np

from nndriver.errors import invalid, require
from nndriver.graph.batching.rules import MIXES_ROWS, Rows, outer_of_result
from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import Node, Tensor
from nndriver.model.subgraph import bytes_of
from nndriver.model.types import Array, Shape

_DIFFERS = "what it computes depends on the batch"


def rows_in(one: Shape, many: Shape, outer: int, batch: int) -> Rows:
    """Where the rows lie in a batched tensor. The axis that has grown must agree with `outer`."""
    for axis, extent in enumerate(one):
        if many == (*one[:axis], extent * batch, *one[axis + 1 :]) and (
            rows := Rows.on_axis(one, axis, outer)
        ):
            return rows
    raise invalid(MIXES_ROWS)


class Proof:
    """Tracks, for each tensor of the batched graph, its batch-1 counterpart and its rows."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._sources: dict[Tensor, Tensor] = {}
        """For the result of each reshape in either graph, the tensor that was reshaped."""
        self._twins: dict[Tensor, tuple[Tensor, int | None]] = {}
        """For each batched tensor: its batch-1 counterpart, and `outer` unless rows share it."""

    def assume_rows(self, one: Tensor, many: Tensor) -> None:
        self._twins[many] = one, 1

    def follow(self, ones: Sequence[Node], manys: Sequence[Node]) -> None:
        """Checks one operation, given its nodes in the batch-1 graph and in the batched one."""
        if any(node.op == "MATMUL" for node in manys):
            ones = [each for node in ones for each in _as_stack(node)]
        ones, manys = self._without_reshapes(ones), self._without_reshapes(manys)
        require([_form(each) for each in ones] == [_form(each) for each in manys], _DIFFERS)
        for one, many in zip(ones, manys, strict=True):
            rows = [self.rows(*pair) for pair in zip(one.inputs, many.inputs, strict=True)]
            outer = None
            if any(rows) or one.outputs[0].shape != many.outputs[0].shape:
                outer = outer_of_result(one, many, rows)
            else:
                require(one.attributes == many.attributes, _DIFFERS)
            for pair in zip(one.outputs, many.outputs, strict=True):
                self._twins[pair[1]] = pair[0], outer
                self.rows(*pair)

    def rows(self, one: Tensor, many: Tensor) -> Rows | None:
        """Where the rows lie in the batched tensor, or None if all rows share it."""
        require((one.dtype, one.quantization) == (many.dtype, many.quantization), _DIFFERS)
        source, grown = self._sources.get(one, one), self._sources.get(many, many)
        if source.data is not None and grown.data is not None:
            outer = self._outer_of_constant(one.shape, many.shape, source, grown)
        else:
            twin, outer = self._twins.get(grown, (None, None))
            require(twin is source, _DIFFERS)
        if outer is None:
            require(one.shape == many.shape, _DIFFERS)
            return None
        return rows_in(one.shape, many.shape, outer, self._batch)

    def _outer_of_constant(
        self, one: Shape, many: Shape, source: Tensor, grown: Tensor
    ) -> int | None:
        assert source.data is not None and grown.data is not None
        if source.size == grown.size:
            require(_same_bits(source.data, grown.data), _DIFFERS)
            return None
        require(len(one) == len(many) and grown.size == source.size * self._batch, _DIFFERS)
        outer = math.prod(one[: int(np.argmax(np.not_equal(one, many)))])
        repeated = source.data.reshape(outer, 1, -1).repeat(self._batch, axis=1)
        require(_same_bits(repeated, grown.data), _DIFFERS)
        return outer

    def _without_reshapes(self, nodes: Sequence[Node]) -> list[Node]:
        for node in nodes:
            if node.op == "RESHAPE":
                self._sources[node.output] = self._sources.get(node.inputs[0], node.inputs[0])
        return [node for node in nodes if node.op != "RESHAPE"]


def _as_stack(node: Node) -> list[Node]:
    """A stack of one matrix product is lowered to a fully connected layer. This undoes that."""
    if node.op != "FULLY_CONNECTED":
        return [node]
    build, (*matrices, bias) = NodeBuilder(node.origin), node.inputs
    stacks = [build.reshape(each, (1, -1, each.shape[-1])) for each in matrices]
    product = build.add("MATMUL", [*stacks, bias], node.output, (1, *node.output.shape))
    build.deliver(product, node.output)
    return build.nodes


def _form(node: Node) -> tuple[str, int, int]:
    return node.op, len(node.inputs), len(node.outputs)


def _same_bits(first: Array, second: Array) -> bool:
    return first is second or np.array_equal(bytes_of(first), bytes_of(second))
