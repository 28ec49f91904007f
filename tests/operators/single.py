"""Models of one operation, whose tensors all arrive at run time."""

from dataclasses import dataclass

import numpy as np

from nndriver.model.types import OperandType
from tests.support.models import F16, F32, I32, Builder

FLOAT, HALF, INT = (F32,), (F16,), (I32,)
COORDINATES = ("TENSOR_QUANT16_ASYMM", 0.125, 0)


@dataclass
class Given:
    """An input. Its kind is (type, scale, zero point), and its values are as stored."""

    values: object
    kind: tuple = FLOAT

    @property
    def array(self):
        return np.asarray(self.values, OperandType[self.kind[0]].dtype)


def single(name, *inputs, to=(FLOAT,), shapes=None, constant=False):
    """The model and its arrays. A number is a scalar, and None is an omitted operand."""
    builder, operands, arrays = Builder(), [], []
    real = "FLOAT16" if inputs[0].kind == HALF else "FLOAT32"
    for each in inputs:
        if each is None:
            operands.append(builder.operand("INT32", [], "NO_VALUE"))
        elif not isinstance(each, Given):
            kind = {bool: "BOOL", int: "INT32", float: real}[type(each)]
            operands.append(builder.constant(each, kind))
        elif constant and each is not inputs[0]:
            operands.append(builder.constant(each.values, *each.kind))
        else:
            operands.append(builder.input(each.array.shape, *each.kind))
            arrays.append(each.array)
    outputs = [
        builder.operand(kind[0], shape, "SUBGRAPH_OUTPUT", *kind[1:])
        for kind, shape in zip(to, shapes or [()] * len(to), strict=True)
    ]
    builder.operations.append({"type": name, "inputs": operands, "outputs": outputs})
    return builder.model(*outputs), arrays


def run(device, name, *inputs, **options):
    model, arrays = single(name, *inputs, **options)
    return device.prepare(model).execute(arrays)


def assert_close(outputs, *expected, tolerance=1e-5):
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.shape == np.shape(wanted)
        np.testing.assert_allclose(output.astype(np.float64), wanted, tolerance, tolerance)
