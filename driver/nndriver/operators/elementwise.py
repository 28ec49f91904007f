"""Operators whose every output element depends on one element of each input."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np

from nndriver.errors import invalid, require
from nndriver.model.types import OperandType, shape_text
from nndriver.operators.attributes import Cast, Clamp, Coefficient
from nndriver.operators.declaration import (
    ACTIVATION,
    BOOL8,
    EVERY_TENSOR,
    F16,
    F32,
    FLOATS,
    FLOATS_AND_QUANT8,
    I32,
    I64,
    PER_CHANNEL,
    PLAIN_INTEGERS,
    QI8,
    QI16,
    QU8,
    QUANT8,
    SYMM8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    Signature,
    fixed_output_range,
    flag,
    float_scalar,
    keeps_quantization_in_hal,
    same_shape,
    uniform,
)

FUSED_ACTIVATIONS = {1: Clamp(0.0, math.inf), 2: Clamp(-1.0, 1.0), 3: Clamp(0.0, 6.0)}

ONE_INPUT: Signature = (Data("input"),)
TWO_INPUTS: Signature = (Data("first"), Data("second"))
COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")

_QUANTIZED = (*QUANT8, QI16)
_WIDER = (QI16, *PLAIN_INTEGERS)
_U8, _I16 = OperandType.TENSOR_UINT8, OperandType.TENSOR_INT16
_WIDENING = ((_U8, _U8, _I16), (_U8, _I16, _I16), (_I16, _U8, _I16))
_SATURABLE = (*FLOATS_AND_QUANT8, *(kind for kind in _WIDER if kind is not I64))
_SQUARABLE = (*FLOATS_AND_QUANT8, QI16, _U8, _I16, I32)
_DIVISIBLE = (F32, OperandType.TENSOR_INT8, _I16, I32, I64)
_CHOICE = (Data("condition"), Data("if_true"), Data("if_false"))
_CASTABLE = (*FLOATS, I32, QU8)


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


def _arithmetic(
    name: str, kinds: tuple[OperandType, ...], extended: tuple[OperandType, ...]
) -> Operator:
    return Operator(
        name=name,
        signatures=((*TWO_INPUTS, ACTIVATION),),
        types=uniform((*kinds, I32), 3),
        extended_types=uniform(extended, 3),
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


def _widening(operator: Operator) -> Operator:
    """As in Arm Compute Library, unsigned bytes may be operands of an int16 result."""
    return replace(operator, extended_types=(*operator.extended_types, *_WIDENING))


def _activated(operator: Operator) -> Operator:
    return replace(operator, extended_signatures=((*TWO_INPUTS, ACTIVATION),))


def _saturating(name: str) -> Operator:
    return replace(_arithmetic(name, (), _SATURABLE), types=())


def _check_squared_steps(call: Call) -> None:
    """Beyond this, the difference would not fit the 64 bits that backends give it."""
    if call.outputs[0].type is QI16:
        require(
            max(each.scale for each in call.inputs) ** 2 <= 2**28 * call.outputs[0].scale,
            "the square of an input's scale may be at most 2^28 times the output's scale",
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


def _comparison(name: str) -> Operator:
    return Operator(
        name=name,
        signatures=(TWO_INPUTS,),
        types=tuple((kind, kind, BOOL8) for kind in (*FLOATS_AND_QUANT8, I32, BOOL8)),
        extended_types=tuple((kind, kind, BOOL8) for kind in _WIDER),
        infer=broadcast,
    )


def _with_coefficient(name: str, value: Parameter, kinds: tuple[OperandType, ...]) -> Operator:
    return Operator(
        name=name,
        signatures=((*ONE_INPUT, value),),
        types=uniform(kinds, 2),
        extended_types=uniform((*FLOATS, *_QUANTIZED), 2),
        infer=lambda call: Inferred((call.shape(),), Coefficient(call.parameters[value.name])),
    )


def infer_pairs(call: Call) -> Inferred:
    require(call.shape() == call.shape(1), "its two inputs must have one shape")
    return same_shape(call)


def _infer_select(call: Call) -> Inferred:
    shapes = {call.shape(position) for position in range(3)}
    require(len(shapes) == 1 or call.extended, "its three inputs must have one shape")
    return broadcast(call)


def _infer_select_rows(call: Call) -> Inferred:
    condition, shape = call.shape(), call.shape(1)
    single_elements = all(math.prod(call.shape(position)) == 1 for position in range(3))
    require(
        single_elements or (call.shape(2) == shape and condition in ((), shape[:1], shape)),
        "the condition must be a scalar, or match the others' first dimension or whole shape",
    )
    return broadcast(call) if single_elements else Inferred((shape,))


def _relu(name: str, bounds: Clamp, kinds: tuple[OperandType, ...] = FLOATS_AND_QUANT8) -> Operator:
    return Operator(
        name=name,
        lowers_to="CLAMP",
        signatures=(ONE_INPUT,),
        types=uniform(kinds, 2),
        extended_types=uniform((*FLOATS_AND_QUANT8, QI16), 2),
        max_rank=4,
        check_quantization=keeps_quantization_in_hal,
        infer=lambda call: Inferred((call.shape(),), bounds),
    )


def _squashing(name: str, output_range: Callable[[Call], None]) -> Operator:
    return Operator(
        name=name,
        signatures=(ONE_INPUT,),
        types=uniform(FLOATS_AND_QUANT8, 2),
        extended_types=((QI16, QI16),),
        max_rank=4,
        check_quantization=output_range,
        infer=same_shape,
    )


OPERATORS = (
    _widening(_arithmetic("ADD", FLOATS_AND_QUANT8, _WIDER)),
    _widening(_arithmetic("SUB", FLOATS_AND_QUANT8, _WIDER)),
    _widening(_saturating("SATURATING_ADD")),
    _widening(_saturating("SATURATING_SUB")),
    _arithmetic("MUL", FLOATS_AND_QUANT8, _WIDER),
    _arithmetic("DIV", FLOATS, _QUANTIZED),
    _widening(_activated(_binary("MAXIMUM", (*FLOATS_AND_QUANT8, I32), extended=_WIDER))),
    _widening(_activated(_binary("MINIMUM", (*FLOATS_AND_QUANT8, I32), extended=_WIDER))),
    _activated(_binary("POW", FLOATS, extended=(I32,))),
    replace(
        _widening(_activated(_binary("SQUARED_DIFFERENCE", (), extended=_SQUARABLE))),
        check_quantization=_check_squared_steps,
    ),
    _binary("FLOOR_DIV", (), extended=_DIVISIBLE),
    _binary("FLOOR_MOD", (), extended=_DIVISIBLE),
    _activated(_binary("TRUNCATE_DIV", (), extended=(I32,))),
    replace(_binary("ATAN2", (), extended=FLOATS), infer=infer_pairs),
    _binary("LOGICAL_AND", (BOOL8,)),
    _binary("LOGICAL_OR", (BOOL8,)),
    *map(_comparison, COMPARISONS),
    replace(
        _binary("PRELU", FLOATS_AND_QUANT8),
        extended_types=((QI16, QI16, QI16), (QI16, QI8, QI16)),
    ),
    _unary("NEG", (*FLOATS, I32), extended=(I64,)),
    _unary("SIGN", (), extended=(F32, I32)),
    _unary("RSQRT", FLOATS_AND_QUANT8, extended=(QI16,)),
    _unary("ABS", (*FLOATS, I32), extended=(*_QUANTIZED, _I16)),
    *(_unary(name, FLOATS, extended=_QUANTIZED) for name in ("EXP", "LOG", "SQRT", "SIN")),
    _unary("COS", (), extended=(*FLOATS, *_QUANTIZED)),
    _unary("FLOOR", FLOATS),
    *(_unary(name, (), extended=FLOATS) for name in ("CEIL", "ROUND", "SQUARE")),
    _unary("HARD_SWISH", FLOATS_AND_QUANT8),
    _unary("LOGICAL_NOT", (BOOL8,)),
    _with_coefficient("ELU", float_scalar("alpha"), FLOATS),
    _with_coefficient("LEAKY_RELU", float_scalar("alpha"), ()),
    _with_coefficient("GELU", flag("approximate"), ()),
    _relu("RELU_0_TO_1", Clamp(0.0, 1.0), ()),
    _relu("RELU", FUSED_ACTIVATIONS[1]),
    _relu("RELU1", FUSED_ACTIVATIONS[2]),
    _relu("RELU6", FUSED_ACTIVATIONS[3]),
    _squashing("LOGISTIC", fixed_output_range(1 / 256, 0)),
    _squashing("TANH", fixed_output_range(1 / 128, 128)),
    Operator(
        name="SELECT",
        signatures=(_CHOICE,),
        types=tuple((BOOL8, kind) for kind in (*FLOATS_AND_QUANT8, I32)),
        extended_types=tuple((BOOL8, kind) for kind in EVERY_TENSOR),
        infer=_infer_select,
    ),
    Operator(
        name="SELECT_ROWS",
        signatures=(_CHOICE,),
        types=(),
        extended_types=tuple((BOOL8, kind) for kind in EVERY_TENSOR),
        infer=_infer_select_rows,
    ),
    Operator(
        name="ADD_N",
        signatures=((Data("input", repeated=True),),),
        types=(),
        extended_types=uniform((*FLOATS, I32), 2),
        infer=broadcast,
    ),
    Operator(
        name="CAST",
        signatures=(ONE_INPUT,),
        types=(
            *product(_CASTABLE, repeat=2),
            *uniform((kind for kind in EVERY_TENSOR if not kind.is_extension), 2),
        ),
        extended_types=tuple(product(EVERY_TENSOR, repeat=2)),
        infer=lambda call: Inferred((call.shape(),), Cast(wraps=call.extended)),
    ),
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
