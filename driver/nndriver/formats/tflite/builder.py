"""Collects the operands, operations and variables of one imported subgraph."""

from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import is_

import numpy as np
from numpy.typing import ArrayLike

from nndriver.errors import DriverError
from nndriver.formats.tflite.reader import NotModelled
from nndriver.model.subgraph import Operand, Operation, Subgraph
from nndriver.model.types import Lifetime, OperandType
from nndriver.operators import find_operator
from nndriver.operators.binding import Binder, Binding


@dataclass(frozen=True)
class ImportedSubgraph(Subgraph):
    """A subgraph from a .tflite file, with the checks that the importer has already made."""

    bindings: dict[int, Binding] = field(default_factory=dict, init=False, compare=False)
    """By an operation's position, so validation need not bind it again. `replace` drops them."""


class SubgraphBuilder:
    """Builds a subgraph. A variable is a name for the operand that holds its latest value."""

    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.operations: list[Operation] = []
        self.variables: MutableMapping[str, int] = {}
        self.incoming: dict[str, int] = {}
        """The inputs for variables that are read before they are written."""
        self._binder = Binder(Subgraph(self.operands, (), (), ()), extended=True)
        self._bound: dict[int, tuple[Binding, Operation, list[Operand]]] = {}
        self._scalars: dict[tuple[OperandType, bytes], int] = {}

    def add(self, operand: Operand) -> int:
        self.operands.append(operand)
        return len(self.operands) - 1

    def constant(self, kind: OperandType, value: ArrayLike) -> int:
        array = np.asarray(value, kind.dtype)
        lifetime = Lifetime.SUBGRAPH if kind is OperandType.SUBGRAPH else Lifetime.CONSTANT_COPY
        if kind.is_tensor or kind is OperandType.SUBGRAPH:
            return self.add(Operand(kind, array.shape, lifetime, data=array.tobytes()))
        key = kind, array.tobytes()  # Most operands would otherwise be the same few options.
        if key not in self._scalars:
            self._scalars[key] = self.add(Operand(kind, array.shape, lifetime, data=key[1]))
        return self._scalars[key]

    def ints(self, *values: int) -> list[int]:
        return [self.constant(OperandType.INT32, value) for value in values]

    def floats(self, *values: float) -> list[int]:
        return [self.constant(OperandType.FLOAT32, value) for value in values]

    def flags(self, *values: bool) -> list[int]:
        return [self.constant(OperandType.BOOL, value) for value in values]

    def omitted(self, kind: OperandType = OperandType.TENSOR_FLOAT32) -> int:
        return self.add(Operand(kind, None, Lifetime.NO_VALUE))

    def like(self, operand: Operand, lifetime: Lifetime = Lifetime.TEMPORARY_VARIABLE) -> int:
        """A new operand with the type and quantization of another, and any shape."""
        shape = operand.shape if operand.channels else None
        return self.add(replace(operand, shape=shape, lifetime=lifetime, data=b""))

    def variable(self, name: str, like: Operand) -> int:
        if name not in self.variables:
            self.variables[name] = self.incoming[name] = self.like(like, Lifetime.SUBGRAPH_INPUT)
        return self.variables[name]

    def changed_variables(self) -> list[str]:
        return [name for name, index in self.variables.items() if index != self.incoming.get(name)]

    def emit(self, kind: str, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Raises NotModelled unless the operator's declaration takes these operands."""
        operation, operator = Operation(kind, tuple(inputs), tuple(outputs)), find_operator(kind)
        assert operator is not None
        try:
            binding = self._binder.bind(operator, operation)
        except DriverError as error:
            raise NotModelled(error.message) from None
        self._bound[len(self.operations)] = binding, operation, self._operands_of(operation)
        self.operations.append(operation)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Removes what was added inside the block, if the block raises NotModelled."""
        counts = len(self.operands), len(self.operations)
        before, incoming, scalars = self.variables, len(self.incoming), len(self._scalars)
        changes: dict[str, int] = {}
        self.variables = ChainMap(changes, before)
        try:
            yield
        except NotModelled:
            del self.operands[counts[0] :], self.operations[counts[1] :]
            while len(self.incoming) > incoming:
                self.incoming.popitem()
            while len(self._scalars) > scalars:
                self._scalars.popitem()
            raise
        else:
            before.update(changes)
        finally:
            self.variables = before

    def finish(self, inputs: Sequence[int], results: Sequence[int]) -> Subgraph:
        outputs = tuple(map(self._as_output, results))
        operands, operations = tuple(self.operands), tuple(self.operations)
        subgraph = ImportedSubgraph(operands, operations, tuple(inputs), outputs)
        for position, operation in enumerate(operations):
            binding, emitted, judged = self._bound[position]
            if emitted is operation and all(map(is_, judged, self._operands_of(operation))):
                subgraph.bindings[position] = binding
        return subgraph

    def _operands_of(self, operation: Operation) -> list[Operand]:
        return [self.operands[index] for index in operation.inputs + operation.outputs]

    def _as_output(self, index: int) -> int:
        if self.operands[index].lifetime is not Lifetime.TEMPORARY_VARIABLE:
            # In the HAL an output cannot also be an input, a constant or another output.
            source, index = index, self.like(self.operands[index])
            self.emit("IDENTITY", [source], [index])
        self.operands[index] = replace(self.operands[index], lifetime=Lifetime.SUBGRAPH_OUTPUT)
        return index
