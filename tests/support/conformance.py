"""Android's NNAPI cases: reading them, running one, and Android's pass rule."""

import base64
import gzip
import json

import numpy as np
import pytest

import nndriver
from nndriver.model.types import OperandType


def load_cases(folder):
    cases = []
    for path in sorted(folder.glob("*/*.jsonl.gz")):
        with gzip.open(path) as lines:
            cases += map(json.loads, lines)
    return cases


def operators_of(case):
    subgraphs = [case["main"], *case["referenced"]]
    return {operation["type"] for each in subgraphs for operation in each["operations"]}


def array_of(operand):
    dtype = OperandType[operand["type"]].dtype
    return np.frombuffer(base64.b64decode(operand["data"]), dtype).reshape(operand["dimensions"])


def tolerance(case, operand):
    """(absolute, relative). Stricter than Android in one thing: int32 is compared exactly."""
    kind = OperandType[operand["type"]]
    if kind.dtype.kind != "f":
        return int(kind.is_quantized), 0
    subgraphs = [case["main"], *case["referenced"]]
    has_half = any(o["type"] == "TENSOR_FLOAT16" for each in subgraphs for o in each["operands"])
    return (5 * 2**-10, 5 * 2**-10) if case["relaxed"] or has_half else (1e-5, 5 * 2**-23)


def run_case(device, case):
    operands = case["main"]["operands"]
    inputs = [
        array_of(operands[i]) if operands[i]["data"] else None for i in case["main"]["inputs"]
    ]
    model = nndriver.Model.from_dict(case)
    assert all(device.get_supported_operations(model)), device.explain_support(model)
    with device.prepare(model) as prepared:
        return prepared.execute(inputs)


def check_case(device, case):
    if case["expect_failure"]:
        with pytest.raises(nndriver.DriverError):
            run_case(device, case)
        return
    for index, actual in zip(case["main"]["outputs"], run_case(device, case), strict=True):
        operand = case["main"]["operands"][index]
        expected = array_of(operand)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if not operand.get("ignored"):
            absolute, relative = tolerance(case, operand)
            np.testing.assert_allclose(
                actual.astype(np.float64), expected.astype(np.float64), relative, absolute
            )
