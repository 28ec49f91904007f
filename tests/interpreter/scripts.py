"""Compares what a script sees on nndriver with what it sees on LiteRT."""

import math
from importlib.resources import files

import numpy as np
import pytest

DIGITS = str(files("nndriver.demo") / "digits.tflite")


def invoke(interpreter, *arrays):
    for detail, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def contents(buffers):
    details = [each.get_tensor_details() for each in buffers]
    return [
        each.read(math.prod(x["shape"]), x["dtype"]).reshape(x["shape"])
        for each, x in zip(buffers, details, strict=True)
    ]


def run_compiled(model, *arrays, signature=0):
    inputs, outputs = model.create_input_buffers(signature), model.create_output_buffers(signature)
    for buffer, array in zip(inputs, arrays, strict=True):
        buffer.write(array)
    model.run_by_index(signature, inputs, outputs)
    return contents(outputs)


def failure(call, *arguments, **keywords):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        call(*arguments, **keywords)
    return isinstance(caught.value, ValueError)


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_same([ours[key] for key in theirs], list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        assert type(ours) is type(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    else:
        assert ours == theirs
