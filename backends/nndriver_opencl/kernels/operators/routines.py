"""Kernels for irregular work. Each thread runs a template by itself, and stores where it likes.

Nothing fuses into such a kernel. An operator with several outputs writes one table of int32, with
a column for each value and floats as their bits, and ordinary nodes take the outputs from that.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.ir import Node, Tensor
from nndriver.model.structure import check_size
from nndriver.model.types import Shape
from nndriver_opencl.kernels.arithmetic import steps
from nndriver_opencl.kernels.syntax import float_literal, vector
from nndriver_opencl.kernels.writer import Kernel, KernelWriter

_MERGED_RUNS = 16


@dataclass(frozen=True)
class Routine:
    """The attributes of a node whose op, in lower case, names its template."""

    operator: str
    """What the model's operation is called in a fault's message."""
    items: int
    inputs: tuple[str, ...]
    values: Mapping[str, object]


class Source:
    """An input as a template sees it. Calling it gives the stored value at an index."""

    def __init__(self, writer: KernelWriter, tensor: Tensor) -> None:
        self._writer, self.tensor = writer, tensor
        self.shape, self.size = tensor.shape, tensor.size

    def __call__(self, index: str) -> str:
        return self._writer.read(self.tensor, 1, index)

    def real(self, index: str) -> str:
        if self.tensor.quantization is None:
            return self(index)
        return f"({steps(self.tensor, self(index))} * {float_literal(self.tensor.scale)})"

    def box(self, start: str) -> str:
        return vector("float", [self.real(f"{start} + {each}") for each in range(4)])


def routine_kernel(writer: KernelWriter, node: Node) -> Kernel:
    routine = node.attributes_as(Routine)

    def put_row(row: str, *values: str) -> str:
        places = (f"({row}) * {len(values)} + {column}" for column in range(len(values)))
        return "\n".join(map(writer.store, [1] * len(values), places, values))

    sources = (Source(writer, each) for each in node.inputs)
    return writer.finish_items(
        node.op.lower(),
        routine.items,
        output=node.output,
        put=lambda index, value: writer.store(1, index, value),
        put_row=put_row,
        fault=lambda cause: writer.fault(replace(node, op=routine.operator), cause),
        literal=float_literal,
        **dict(zip(routine.inputs, sources, strict=True)),
        **routine.values,
    )


class Expansion(NodeBuilder):
    """Builds the nodes that stand for one, each with a single output."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.origin)
        self._node = node

    def routine(
        self,
        op: str,
        items: int,
        dtype: DTypeLike,
        shape: Shape,
        inputs: Mapping[str, Tensor],
        **values: object,
    ) -> Tensor:
        check_size(shape, np.dtype(dtype).itemsize)
        routine = Routine(self._node.op, items, tuple(inputs), values)
        return self.add(op, [*inputs.values()], constant(0, dtype), shape, routine)

    def sorted(self, keys: Tensor) -> Tensor:
        """Sorts each row of distinct int64 keys. Every pass merges runs, with the same program."""
        run = 1
        while run < keys.shape[-1]:
            inputs = {"keys": keys, "run": constant([run], np.int32)}
            keys = self.routine(
                "MERGE_RUNS", keys.size, np.int64, keys.shape, inputs, runs=_MERGED_RUNS
            )
            run *= _MERGED_RUNS
        return keys

    def columns(self, table: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs' values, which take up the table's columns in their order."""
        rows, start, values = math.prod(table.shape[:-1]), 0, []
        for output in outputs:
            part = self.take(table, -1, range(start, start := start + output.size // rows))
            if output.is_float or output.quantization:
                part = self.add("FROM_BITS", [part], constant(0, np.float32), part.shape)
            if output.quantization:
                part = self.add("QUANTIZE", [part], output, part.shape)
            values.append(self.cast(part, output.dtype))
        return values

    def used_rows(self, table: Tensor) -> Tensor:
        """The sum of the last column."""
        width = table.shape[-1]
        return self.reduce("REDUCE_SUM", self.take(table, -1, range(width - 1, width)), -2)

    def finish(self, *values: Tensor) -> list[Node]:
        for value, output in zip(values, self._node.outputs, strict=True):
            self.deliver(value, output)
        return self.nodes
