"""A case's model and tensors, and the variants that Android derives from them."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from nndriver.formats.model import Model
from nndriver.formats.operation_list import without_sample_data
from nndriver.model.subgraph import array_from_bytes
from nndriver.model.types import Array, OperandType
from nndriver.v1 import model_pb2

UNSIGNED = OperandType.TENSOR_QUANT8_ASYMM.name
SIGNED = OperandType.TENSOR_QUANT8_ASYMM_SIGNED.name


@dataclass(frozen=True)
class Example:
    message: model_pb2.OperationList

    def model(self, *, unknown_output_shapes: bool = False) -> Model:
        message = without_sample_data(copy.deepcopy(self.message))
        for index in message.main.outputs if unknown_output_shapes else ():
            dimensions = message.main.operands[index].dimensions
            dimensions[:] = [0] * len(dimensions)
        return Model.from_operation_list(message)

    def inputs(self) -> list[Array | None]:
        operands = (self.message.main.operands[index] for index in self.message.main.inputs)
        return [_value(each) if each.data else None for each in operands]

    def expected(self) -> list[Array]:
        return [_value(self.message.main.operands[index]) for index in self.message.main.outputs]

    def signed(self) -> Self:
        """The same real numbers, with every unsigned 8-bit tensor stored as a signed one."""
        message = copy.deepcopy(self.message)
        for subgraph in (message.main, *message.referenced):
            for operand in subgraph.operands:
                if operand.type == UNSIGNED:
                    operand.type = SIGNED
                    operand.zero_point -= 128
                    operand.data = (np.frombuffer(operand.data, np.uint8) ^ 0x80).tobytes()
        return type(self)(message)


def _value(operand: model_pb2.Operand) -> Array:
    dtype = OperandType[operand.type].dtype
    return array_from_bytes(operand.data, dtype).reshape(tuple(operand.dimensions))
