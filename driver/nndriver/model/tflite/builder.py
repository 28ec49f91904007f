"""Collects the operands and operations of one imported subgraph."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nndriver.model.subgraph import Operand, Operation
from nndriver.model.types import Lifetime, OperandType


class SubgraphBuilder:
    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.operations: list[Operation] = []

    def add(self, operand: Operand) -> int:
        self.operands.append(operand)
        return len(self.operands) - 1

    def constant(self, kind: OperandType, value: ArrayLike) -> int:
        array = np.asarray(value, kind.dtype)
        return self.add(Operand(kind, array.shape, Lifetime.CONSTANT_COPY, data=array.tobytes()))

    def ints(self, *values: int) -> list[int]:
        return [self.constant(OperandType.INT32, value) for value in values]

    def flag(self, value: bool) -> int:
        return self.constant(OperandType.BOOL, value)

    def omitted(self, kind: OperandType) -> int:
        return self.add(Operand(kind, None if kind.is_tensor else (), Lifetime.NO_VALUE))

    def temporary_like(self, index: int) -> int:
        """A new computed operand with the type and quantization of another."""
        like = self.operands[index]
        return self.add(replace(like, shape=None, lifetime=Lifetime.TEMPORARY_VARIABLE, data=b""))

    def emit(self, kind: str, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self.operations.append(Operation(kind, tuple(inputs), tuple(outputs)))
