"""One subgraph of the file while it is imported, and one of its operators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nndriver.errors import invalid, located, require
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.builder import SubgraphBuilder
from nndriver.formats.tflite.reader import NotModelled, TfliteFile, integers, text
from nndriver.model.structure import check_size
from nndriver.model.subgraph import VARIABLE_TENSOR_PREFIX, Operand, bytes_of
from nndriver.model.types import Lifetime


@dataclass
class Scope:
    """Maps the tensors of one of the file's subgraphs to operands, as they are read and written."""

    file: TfliteFile
    index: int
    builder: SubgraphBuilder
    initializer: SubgraphBuilder
    """Builds the subgraph that gives variables their first values."""
    operands: dict[int, int] = field(default_factory=dict)
    """The operand of each tensor that is an input or has been written."""
    resources: dict[int, str] = field(default_factory=dict)
    """The variable that each resource tensor names."""
    postponed: dict[int, "SourceOperator"] = field(default_factory=dict)
    """By its result, each operator that its readers may do without, such as one that widens a
    constant which they take narrow."""
    passed: dict[int, tuple["Scope", int]] = field(default_factory=dict)
    """The inputs of an inlined subgraph that are a caller's narrow constants, and their place."""

    def __post_init__(self) -> None:
        self.source = self.file.subgraph(self.index)

    def tensor(self, index: int) -> Any:
        tensors = self.source.tensors or ()
        if not 0 <= index < len(tensors):
            raise invalid(f"tensor {index} does not exist")
        return tensors[index]

    def is_resource(self, index: int) -> bool:
        return bool(self.tensor(index).type == schema.TensorType.RESOURCE)

    def resource(self, index: int) -> str:
        if index not in self.resources:
            raise NotModelled("it has a resource that is not a plain variable")
        return self.resources[index]

    def is_stored(self, index: int) -> bool:
        """Whether the tensor's value is in the file."""
        tensor = self.tensor(index)
        is_given = index in self.operands or index in self.passed
        return not (is_given or tensor.isVariable) and self.file.has_value(tensor)

    def origin(self, index: int) -> tuple["Scope", int]:
        """Where the tensor is defined: here, or in a caller that has passed it."""
        return (self, index) if index in self.operands else self.passed.get(index, (self, index))

    def read(self, index: int) -> int:
        if index == -1:
            return self.builder.omitted()
        if index in self.operands:
            return self.operands[index]
        if index in self.passed:
            holder, there = self.passed[index]
            return holder.read(there)
        tensor = self.tensor(index)
        with located(f"tensor {index} ({text(tensor.name)!r})"):
            if tensor.isVariable:
                return self._read_variable(index)
            if self.file.has_value(tensor):
                return self.builder.add(self.file.constant(tensor))
        return self.builder.omitted(self.file.computed(tensor).type)

    def write(self, index: int) -> int:
        self.operands[index] = self.builder.add(self.file.computed(self.tensor(index)))
        return self.operands[index]

    def declare_input(self, index: int) -> int:
        operand = self.file.computed(self.tensor(index))
        self.operands[index] = self.builder.like(operand, Lifetime.SUBGRAPH_INPUT)
        return self.operands[index]

    def next_value(self, index: int) -> int:
        """An output for the new value of a variable tensor."""
        tensor = self.tensor(index)
        require(tensor.isVariable, f"its state, tensor {index}, is not a variable")
        if index in self.operands:  # It is an input, so the caller keeps the state.
            return self.write(index)
        name = self._variable_name(index)
        self.builder.variables[name] = self.builder.add(self.file.computed(tensor))
        return self.builder.variables[name]

    def _variable_name(self, index: int) -> str:
        return f"{VARIABLE_TENSOR_PREFIX}{self.index}:{index}"

    def _read_variable(self, index: int) -> int:
        name, operand = self._variable_name(index), self.file.computed(self.tensor(index))
        if name not in self.initializer.variables:
            shape = operand.default_shape or ()
            check_size(shape, operand.type.dtype.itemsize)
            require(min(shape, default=0) >= 0, f"shape {list(shape)} is negative")
            self.file.charge.add(math.prod(shape) * operand.type.dtype.itemsize, "its state")
            zeros = bytes_of(np.full(shape, operand.zero_point, operand.type.dtype))
            initial = replace(operand, shape=shape, lifetime=Lifetime.CONSTANT_COPY, data=zeros)
            self.initializer.variables[name] = self.initializer.add(initial)
        current = self.builder.variable(name, operand)
        if current == self.builder.incoming.get(name):  # Unlike a resource, it keeps its shape.
            held = self.builder.operands[current]
            self.builder.operands[current] = replace(held, shape=operand.default_shape)
        return current


def options_of(operator: Any, table: str) -> Any:
    """The schema's `<table>Options`, with its defaults where the file has none."""
    kind = getattr(schema, f"{table}OptionsT")
    for each in (operator.builtinOptions, operator.builtinOptions2):
        if isinstance(each, kind):
            return each
    return kind()


class SourceOperator:
    """One of the file's operators, as a converter sees it."""

    def __init__(self, scope: Scope, table: Any) -> None:
        self.scope = scope
        self.builder = scope.builder
        self.table = table
        self.name = scope.file.operator_name(table)
        self.input_tensors = integers(table.inputs)
        self.output_tensors = integers(table.outputs)

    def options(self, table: str) -> Any:
        return options_of(self.table, table)

    def inputs(self, count: int | None = None) -> list[int]:
        """The input operands. With a count, they are padded to that many with omitted ones."""
        tensors = self.input_tensors
        if count is not None:
            require(len(tensors) <= count, f"it has {len(tensors)} inputs, but takes {count}")
            tensors += (-1,) * (count - len(tensors))
        return [self.scope.read(index) for index in tensors]

    def outputs(self) -> list[int]:
        return [self.scope.write(index) for index in self.output_tensors]

    def operand(self, index: int) -> Operand:
        return self.builder.operands[index]

    def emit(self, kind: str, inputs: Sequence[int]) -> None:
        self.builder.emit(kind, inputs, self.outputs())
