"""Operators that make a tensor from a few numbers, or from a shape."""

import math
from itertools import zip_longest

import numpy as np

from nndriver.errors import require
from nndriver.model.types import OperandType
from nndriver.operators.attributes import Axis, Extents, Progression
from nndriver.operators.declaration import (
    BOOL8,
    F32,
    I32,
    I64,
    QUANT8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    index_tensor,
    same_shape,
    single,
    uniform,
)

NUMBERS = (F32, I32, I64)
BYTES = (*QUANT8, OperandType.TENSOR_INT8, OperandType.TENSOR_UINT8, BOOL8)
_BOUNDS = ("start", "limit", "delta")


def _infer_range(call: Call) -> Inferred:
    start, limit, delta = numbers = [call.parameters[name] for name in _BOUNDS]
    is_float = call.outputs[0].type is F32
    require(
        all(isinstance(each, float) == is_float for each in numbers),
        "start, limit and delta must have the output's type",
    )
    fault = f"steps of {delta} do not lead from {start} to {limit}"
    require((delta > 0 and start <= limit) or (delta < 0 and start >= limit), fault)
    if is_float:
        with np.errstate(all="ignore"):  # LiteRT counts in float32.
            steps = float((np.float32(limit) - np.float32(start)) / np.float32(delta))
        require(math.isfinite(steps), fault)
    count = math.ceil(steps) if is_float else -((start - limit) // delta)
    return Inferred(((count,),), Progression(start, delta))


def _infer_one_hot(call: Call) -> Inferred:
    shape, depth, axis = call.shape(), single(call, "depth"), call.parameters["axis"]
    require(depth >= 0, f"the depth must be at least 0, not {depth}")
    require(-1 <= axis <= len(shape), f"axis {axis} is out of range for rank {len(shape) + 1}")
    require(
        math.prod(call.shape(1)) == math.prod(call.shape(2)) == 1,
        "the on and off values must be one number each",
    )
    axis %= len(shape) + 1
    return Inferred(((*shape[:axis], depth, *shape[axis:]),), Axis(axis))


def _infer_broadcast_shape(call: Call) -> Inferred:
    first, second = call.parameters["first"], call.parameters["second"]
    pairs = [*zip_longest(first[::-1], second[::-1], fillvalue=1)][::-1]
    require(
        all(a == b or 1 in (a, b) for a, b in pairs),
        f"shapes {first} and {second} do not broadcast",
    )
    return Inferred(((len(pairs),),), Extents(tuple(b if a == 1 else a for a, b in pairs)))


OPERATORS = (
    Operator(
        name="RANGE",
        signatures=(tuple(Parameter(name, NUMBERS, rank=0) for name in _BOUNDS),),
        types=(),
        extended_types=uniform(NUMBERS, 1),
        infer=_infer_range,
    ),
    Operator(
        name="ONE_HOT",
        signatures=(
            (
                Data("indexes"),
                index_tensor("depth", rank=None),
                Data("on_value"),
                Data("off_value"),
                Parameter("axis"),
            ),
        ),
        types=(),
        extended_types=tuple((index, kind) for kind in NUMBERS + BYTES for index in (I32, I64)),
        infer=_infer_one_hot,
    ),
    Operator(
        name="ZEROS_LIKE",
        signatures=((Data("input"),),),
        types=(),
        extended_types=uniform(NUMBERS, 2),
        infer=same_shape,
    ),
    Operator(
        name="BROADCAST_ARGS",
        signatures=((index_tensor("first"), index_tensor("second")),),
        types=(),
        extended_types=uniform((I32, I64), 1),
        infer=_infer_broadcast_shape,
    ),
)
