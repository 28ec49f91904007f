"""Gives each row of a batch its own copy of a model's variables, along their first axis."""

from dataclasses import replace

import numpy as np

from nndriver.errors import require
from nndriver.formats.model import Model
from nndriver.graph.validation import validate_subgraphs
from nndriver.model.subgraph import Operand, Operation, Subgraph, Variables
from nndriver.model.types import Lifetime, OperandType, Shape


def variable_shapes(model: Model) -> dict[str, Shape]:
    """The shape of each variable's initial value."""
    variables, main = model.variables, model.main
    read = dict(zip(variables.read, main.inputs[len(model.inputs) :], strict=True))
    shapes = {name: main.operands[read[name]].shape or () for name in variables.zeroed}
    shapes |= _initialized_shapes(variables)
    for name in (*variables.read, *variables.written, *shapes):
        require(shapes.get(name), f"the variable {name} has no initial value with a first axis")
    return shapes


def _initialized_shapes(variables: Variables) -> dict[str, Shape]:
    shapes = {}
    if initializer := variables.initializer:
        valid = validate_subgraphs(initializer, (), extended=True)
        valid.propagate(facts := valid.constants())
        for name, index in zip(variables.initialized, initializer.outputs, strict=True):
            shapes[name] = facts.shapes.get(index) or ()
    return shapes


def repeated_initializer(variables: Variables, batch: int) -> Subgraph | None:
    initializer = variables.initializer
    if initializer is None:
        return None
    operands, operations, outputs = list(initializer.operands), list(initializer.operations), []
    shapes = _initialized_shapes(variables).values()
    for index, shape in zip(initializer.outputs, shapes, strict=True):
        multiples = integer_constant([batch] + [1] * (len(shape) - 1))
        operands += [multiples, replace(operands[index], shape=None, default_shape=None)]
        operands[index] = replace(operands[index], lifetime=Lifetime.TEMPORARY_VARIABLE)
        outputs.append(len(operands) - 1)
        operations.append(Operation("TILE", (index, len(operands) - 2), (outputs[-1],)))
    return Subgraph(tuple(operands), tuple(operations), (), tuple(outputs))


def integer_constant(values: list[int]) -> Operand:
    require(all(abs(each) < 2**31 for each in values), "an extent does not fit 32 bits")
    data = np.array(values, np.int32).tobytes()
    return Operand(OperandType.TENSOR_INT32, (len(values),), Lifetime.CONSTANT_COPY, data=data)
