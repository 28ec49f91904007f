"""Collects the operands, operations and variables of one imported subgraph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nndriver.errors import DriverError
from nndriver.formats.tflite.reader import NotModelled
from nndriver.model.subgraph import Operand, Operation, Subgraph
from nndriver.model.types import Lifetime, OperandType
from nndriver.operators import find_operator
from nndriver.operators.binding import bind


class SubgraphBuilder:
    """A variable is a name for whichever operand holds its value now."""

    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.operations: list[Operation] = []
        self.variables: dict[str, int] = {}
        self.incoming: dict[str, int] = {}
        """The inputs for variables that are read before they are written."""

    def add(self, operand: Operand) -> int:
        self.operands.append(operand)
        return len(self.operands) - 1

    def constant(self, kind: OperandType, value: ArrayLike) -> int:
        array = np.asarray(value, kind.dtype)
        lifetime = Lifetime.SUBGRAPH if kind is OperandType.SUBGRAPH else Lifetime.CONSTANT_COPY
        return self.add(Operand(kind, array.shape, lifetime, data=array.tobytes()))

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
            bind(operator, operation, Subgraph(self.operands, (), (), ()), extended=True)
        except DriverError as error:
            raise NotModelled(error.message) from None
        self.operations.append(operation)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Undoes what was added if that ends in NotModelled."""
        counts = len(self.operands), len(self.operations)
        variables, incoming = dict(self.variables), dict(self.incoming)
        try:
            yield
        except NotModelled:
            del self.operands[counts[0] :], self.operations[counts[1] :]
            self.variables, self.incoming = variables, incoming
            raise

    def finish(self, inputs: Sequence[int], results: Sequence[int]) -> Subgraph:
        outputs = tuple(map(self._as_output, results))
        return Subgraph(tuple(self.operands), tuple(self.operations), tuple(inputs), outputs)

    def _as_output(self, index: int) -> int:
        if self.operands[index].lifetime is not Lifetime.TEMPORARY_VARIABLE:
            # In the HAL an output cannot also be an input, a constant or another output.
            source, index = index, self.like(self.operands[index])
            self.emit("IDENTITY", [source], [index])
        self.operands[index] = replace(self.operands[index], lifetime=Lifetime.SUBGRAPH_OUTPUT)
        return index
