"""Builds operation lists, in their JSON form."""

import base64
from contextlib import contextmanager

import numpy as np

import nndriver
from nndriver.model.types import OperandType

F32, F16, I32 = "TENSOR_FLOAT32", "TENSOR_FLOAT16", "TENSOR_INT32"
QU8, QI8 = "TENSOR_QUANT8_ASYMM", "TENSOR_QUANT8_ASYMM_SIGNED"
PER_CHANNEL = "TENSOR_QUANT8_SYMM_PER_CHANNEL"
SAME, VALID = 1, 2
NONE, RELU, RELU1, RELU6 = range(4)


class Index(int):
    """An operand, where a plain number is the value of a constant scalar."""


class Builder:
    """Dimensions are the HAL's: 0 is unknown, and so is a missing rank."""

    def __init__(self, extended=False):
        self.extended = extended
        self.operands, self.operations, self.inputs = [], [], []

    def operand(self, kind, dimensions, lifetime, scale=0.0, zero_point=0, **more):
        self.operands.append(
            {
                "type": kind,
                "dimensions": list(dimensions),
                "lifetime": lifetime,
                "scale": scale,
                "zero_point": zero_point,
                **more,
            }
        )
        return Index(len(self.operands) - 1)

    def input(self, dimensions, kind=F32, *quantization, **more):
        self.inputs.append(self.operand(kind, dimensions, "SUBGRAPH_INPUT", *quantization, **more))
        return self.inputs[-1]

    def constant(self, values, kind=F32, *quantization, **more):
        array = np.asarray(values, OperandType[kind].dtype)
        data = base64.b64encode(array.tobytes()).decode()
        return self.operand(kind, array.shape, "CONSTANT_COPY", *quantization, data=data, **more)

    def op(self, name, *inputs, to=None):
        """`to` is the output's (type, scale, zero point); by default, the first input's."""
        scalars = {bool: "BOOL", int: "INT32", float: "FLOAT32"}
        indexes = [
            each if isinstance(each, Index) else self.constant(each, scalars.get(type(each), I32))
            for each in inputs
        ]
        first = self.operands[indexes[0]]
        kind, *quantization = to or (first["type"], first["scale"], first["zero_point"])
        output = self.operand(kind, [], "TEMPORARY_VARIABLE", *quantization)
        self.operations.append({"type": name, "inputs": indexes, "outputs": [output]})
        return output

    def document(self, *outputs):
        for index in outputs:
            self.operands[index]["lifetime"] = "SUBGRAPH_OUTPUT"
        graph = {"operands": self.operands, "operations": self.operations, "inputs": self.inputs}
        return {"main": {**graph, "outputs": list(outputs)}, "extended": self.extended}

    def model(self, *outputs):
        return nndriver.Model.from_dict(self.document(*outputs))


def negation(dimensions=(4,)):
    builder = Builder()
    return builder.model(builder.op("NEG", builder.input(dimensions, name="x")))


def noise(shape, dtype=np.float32, seed=0):
    random = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        return random.normal(size=shape).astype(dtype)
    if np.dtype(dtype).kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    limits = np.iinfo(dtype)
    return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def noise_for(prepared, seed=0):
    return [noise(each.shape, each.dtype, seed + i) for i, each in enumerate(prepared.inputs)]


def assert_agree(outputs, expected):
    """Integers bit for bit, and floats to within rounding at the tensor's own magnitude."""
    for output, wanted in zip(outputs, expected, strict=True):
        assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(output, wanted)
            continue
        relative = 1e-5 if wanted.dtype == np.float32 else 2e-3
        magnitude = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(output, wanted, relative, relative * magnitude)


def assert_matches_reference(device, reference, model, inputs=None):
    """Gives the number of kernels that the device ran."""
    prepared = device.prepare(model)
    inputs = inputs or noise_for(prepared)
    outputs, timing = prepared.execute_timed(inputs, kernels=True)
    assert_agree(outputs, reference.prepare(model).execute(inputs))
    return len(timing.kernels)


@contextmanager
def refused(message, status="INVALID_ARGUMENT"):
    import pytest  # Only here, since the soak builds models where there is no pytest.

    with pytest.raises(nndriver.DriverError, match=message) as caught:
        yield
    assert caught.value.status is nndriver.ErrorStatus[status]
