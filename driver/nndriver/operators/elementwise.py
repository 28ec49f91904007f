"""Operators whose every output element depends on one element of each input."""

import math
from collections.abc import Callable
from itertools import product

import numpy as np

from nndriver.errors import invalid, require
from nndriver.model.types import OperandType, shape_text
from nndriver.operators.attributes import Clamp
from nndriver.operators.declaration import (
    ACTIVATION,
    F16,
    F32,
    FLOATS,
    FLOATS_AND_QUANT8,
    I32,
    I64,
    PER_CHANNEL,
    QI16,
    QUANT8,
    SYMM8,
    Call,
    Data,
    Inferred,
    Operator,
    Signature,
    fixed_output_range,
    keeps_quantization_in_hal,
    same_shape,
    uniform,
)

FUSED_ACTIVATIONS = {1: Clamp(0.0, math.inf), 2: Clamp(-1.0, 1.0), 3: Clamp(0.0, 6.0)}

ONE_INPUT: Signature = (Data("input"),)
TWO_INPUTS: Signature = (Data("first"), Data("second"))


def broadcast(call: Call) -> Inferred:
    shapes = [call.shape(position) for position in range(len(call.inputs))]
    try:
        return Inferred((np.broadcast_shapes(*shapes),))
    except ValueError:
        listed = " and ".join(map(shape_text, shapes))
        raise invalid(f"shapes {listed} do not broadcast") from None


def _infer_arithmetic(call: Call) -> Inferred:
    require(
        call.extended or call.inputs[0].type is not I32 or call.parameters["activation"] == 0,
        "TENSOR_INT32 takes no fused activation",
    )
    return broadcast(call)


def _arithmetic(name: str, kinds: tuple[OperandType, ...]) -> Operator:
    return Operator(
        name=name,
        signatures=((*TWO_INPUTS, ACTIVATION),),
        types=uniform((*kinds, I32), 3),
        extended_types=uniform([I64], 3),
        max_rank=4,
        infer=_infer_arithmetic,
    )


def _binary(
    name: str, kinds: tuple[OperandType, ...], extended: tuple[OperandType, ...] = ()
) -> Operator:
    return Operator(
        name=name,
        signatures=(TWO_INPUTS,),
        types=uniform(kinds, 3),
        extended_types=uniform(extended, 3),
        infer=broadcast,
    )


def _unary(
    name: str, kinds: tuple[OperandType, ...], extended: tuple[OperandType, ...] = ()
) -> Operator:
    return Operator(
        name=name,
        signatures=(ONE_INPUT,),
        types=uniform(kinds, 2),
        extended_types=uniform(extended, 2),
        infer=same_shape,
    )


def _relu(name: str, bounds: Clamp) -> Operator:
    return Operator(
        name=name,
        lowers_to="CLAMP",
        signatures=(ONE_INPUT,),
        types=uniform(FLOATS_AND_QUANT8, 2),
        max_rank=4,
        check_quantization=keeps_quantization_in_hal,
        infer=lambda call: Inferred((call.shape(),), bounds),
    )


def _squashing(name: str, output_range: Callable[[Call], None]) -> Operator:
    return Operator(
        name=name,
        signatures=(ONE_INPUT,),
        types=uniform(FLOATS_AND_QUANT8, 2),
        max_rank=4,
        check_quantization=output_range,
        infer=same_shape,
    )


OPERATORS = (
    _arithmetic("ADD", FLOATS_AND_QUANT8),
    _arithmetic("SUB", FLOATS_AND_QUANT8),
    _arithmetic("MUL", FLOATS_AND_QUANT8),
    _arithmetic("DIV", FLOATS),
    _binary("MAXIMUM", (*FLOATS_AND_QUANT8, I32), extended=(I64,)),
    _binary("MINIMUM", (*FLOATS_AND_QUANT8, I32), extended=(I64,)),
    _binary("POW", FLOATS),
    _binary("PRELU", FLOATS_AND_QUANT8),
    _unary("NEG", (*FLOATS, I32), extended=(I64,)),
    _unary("RSQRT", FLOATS_AND_QUANT8),
    _relu("RELU", FUSED_ACTIVATIONS[1]),
    _relu("RELU1", FUSED_ACTIVATIONS[2]),
    _relu("RELU6", FUSED_ACTIVATIONS[3]),
    _squashing("LOGISTIC", fixed_output_range(1 / 256, 0)),
    _squashing("TANH", fixed_output_range(1 / 128, 128)),
    Operator(
        name="QUANTIZE",
        signatures=(ONE_INPUT,),
        types=tuple(product(FLOATS, QUANT8)),
        extended_types=tuple(product((F32, *QUANT8, QI16), (*QUANT8, QI16))),
        infer=same_shape,
    ),
    Operator(
        name="DEQUANTIZE",
        signatures=(ONE_INPUT,),
        types=tuple(product((*QUANT8, SYMM8, PER_CHANNEL), FLOATS)),
        extended_types=((QI16, F32), (F16, F32)),
        max_rank=4,
        infer=same_shape,
    ),
)
